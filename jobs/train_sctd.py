"""Train SCTD on Ray: `ray job submit -- python jobs/train_sctd.py [the options of distrec train]`."""

from distrec.cli.job import run_train_job

if __name__ == "__main__":
    run_train_job("sctd")
