"""Points dbt's test fixtures at the throwaway cluster, with the package installed."""

import os
from pathlib import Path

import pytest
from dbt.tests.util import run_dbt

pytest_plugins = ["dbt.tests.fixtures.project"]


@pytest.fixture(scope="class")
def dbt_profile_target():
    return {
        "type": "postgres",
        "threads": 4,
        "host": os.environ["PGHOST"],
        "port": int(os.environ["PGPORT"]),
        "user": "analyst",
        "pass": "",
        "dbname": os.environ["PGDATABASE"],
    }


@pytest.fixture(scope="class")
def package_directory():
    return Path(__file__).parents[3] / "dbt"


@pytest.fixture(scope="class")
def packages(package_directory):
    return {"packages": [{"local": str(package_directory)}]}


@pytest.fixture(scope="class")
def project(project):
    run_dbt(["deps"])
    # That command has unloaded the adapter.
    run_dbt(["parse"])
    return project
