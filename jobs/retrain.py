"""Retrain on Ray: `ray job submit -- python jobs/retrain.py MODEL [the options of distrec retrain]`."""

from distrec.cli.job import run_retrain_job

if __name__ == "__main__":
    run_retrain_job()
