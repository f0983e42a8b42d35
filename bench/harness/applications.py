"""What order entry and the help desk pay, with their stream tables and the advised indexes, against running alone."""

from harness import duet
from harness.half_load import take_turn
from harness.servers import ABSENT, DEFAULTS, ON_TIME, Templates
from harness.side import Figures, Load, Side, compared
from harness.workloads import HELP_DESK, ORDER_ENTRY

# Warehouses; tens of thousands of issues.
SCALES = {ORDER_ENTRY.name: 2, HELP_DESK.name: 4}
# The lead-in is for planning each table's deltas.
STEADY = Load(clients=1, lead_in=3, seconds=2, rate=500, lead_out=1)
# Long enough for the scheduler to believe in the load, and for backlogs to build up.
SATURATED = Load(clients=4, lead_in=5, seconds=15)


def steady(templates: Templates, number: int, windows: int) -> list[Figures]:
    """At a fixed rate, with every refresh on time and on the writer's core."""
    return duet.play_windows(templates, ON_TIME, STEADY, number, windows)


def saturated(templates: Templates, number: int) -> Figures:
    """With default settings, on all cores. So the two clusters take turns."""
    figures = {}
    for configuration in (ABSENT, DEFAULTS)[:: -1 if number % 2 else 1]:
        with templates.running_copy(configuration) as server:
            figures[configuration.name] = take_turn(Side(server, configuration), SATURATED, number)
    return compared(figures[ABSENT.name], figures[DEFAULTS.name])
