"""Log a run's settings and metrics to MLflow, in a local file and with no network.

python examples/tracking.py
"""

import os

import asyncrl

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow

mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run() as tracked:
    # MLflow's current run belongs to this thread, and the callback runs on another.
    run_id = tracked.info.run_id

    def on_event(event, run):
        if event["event"] == "started":
            mlflow.log_params(run.settings(), run_id=run_id)
        elif event["event"] == "update":
            numbers = {name: value for name, value in event.items() if isinstance(value, int | float)}
            mlflow.log_metrics(numbers, step=event["steps"], run_id=run_id)
        elif event["event"] == "evaluation" and event["returns"]:
            mlflow.log_metric("eval/return_mean", event["return_mean"], step=event["steps"], run_id=run_id)

    asyncrl.train("CartPole-v1", total_steps=10_240, eval={"every_steps": 5000}, on_event=on_event)
