"""Search for a learning rate with Optuna, and prune the trials that fall behind. Needs `pip install optuna`.

python examples/search.py 20
"""

import asyncio
import sys

import optuna

import asyncrl


async def try_one(study: optuna.Study) -> None:
    trial = study.ask()
    lr = trial.suggest_float("lr", 1e-6, 1e-2, log=True)
    async with asyncrl.start("CartPole-v1", algo={"lr": lr}, total_steps=20_000, seed=trial.number) as run:
        async for event in run.events():
            if event["event"] == "update" and event["return_mean"] is not None:
                trial.report(event["return_mean"], event["steps"])
                if trial.should_prune():
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    print(f"lr {lr:.2g}: pruned at step {event['steps']:,}")
                    return  # leaving the block stops the run
        score = (await run.wait())["return_mean"]
    study.tell(trial, score)
    print(f"lr {lr:.2g}: return {score:.0f}")


async def search(trials: int) -> None:
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=8000)
    study = optuna.create_study(direction="maximize", pruner=pruner, sampler=optuna.samplers.TPESampler(seed=0))
    for lr in (1e-3, 1e-6):  # the default, and the bottom of the range
        study.enqueue_trial({"lr": lr})
    for _ in range(trials):
        await try_one(study)
    print("best:", study.best_params)


asyncio.run(search(int(sys.argv[1])))
