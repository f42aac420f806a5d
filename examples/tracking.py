"""Callbacks for two trackers. Install the one that you use, and add runtime.callbacks=tracking.py:MLflow"""

import rayfl


def final_scores(result):
    return {
        f"final/{label}/{split}/{metric}": value
        for label, splits in result.results.items()
        for split, metrics in splits.items()
        for metric, value in metrics.items()
    }


class WeightsAndBiases(rayfl.Callback):
    def on_start(self, config, folder):
        import wandb

        self.run = wandb.init(project="rayfl", name=folder.name, config=config)

    def on_round(self, row):
        self.run.log(row, step=row["round"])

    def on_end(self, result):
        self.run.summary.update(final_scores(result))
        self.run.finish(exit_code=int(result.status != "finished"))


class MLflow(rayfl.Callback):
    def on_start(self, config, folder):
        import mlflow

        self.mlflow = mlflow
        mlflow.start_run(run_name=folder.name)
        mlflow.log_params(config)

    def on_round(self, row):
        self.mlflow.log_metrics(row, step=row["round"])

    def on_end(self, result):
        self.mlflow.log_metrics(final_scores(result))
        self.mlflow.end_run("FINISHED" if result.status == "finished" else "FAILED")
