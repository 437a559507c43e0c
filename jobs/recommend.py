"""Write all users' lists on Ray: `ray job submit -- python jobs/recommend.py RUN_OR_REGISTRY --out DIRECTORY`."""

from distrec.cli.job import run_recommend_job

if __name__ == "__main__":
    run_recommend_job()
