"""The parts of bench/overhead.py."""
