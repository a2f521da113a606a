"""Tune PPO with Optuna. Each row of the log is reported, and a trial that falls behind is stopped."""

import optuna

import hotloop as hl

STEPS = 20_000


def objective(trial: optuna.Trial) -> float:
    def report(row: dict[str, float]) -> None:
        if "episode_return" in row:
            trial.report(row["episode_return"], int(row["steps"]))
            if trial.should_prune():
                trainer.stop()

    algorithm = hl.PPO(lr=trial.suggest_float("lr", 1e-5, 1e-2, log=True), epochs=trial.suggest_int("epochs", 2, 10))
    with hl.Trainer("CartPole-v1", algorithm, log_every=STEPS // 10, on_log=report, progress=False) as trainer:
        trainer.train(STEPS)
    if trainer.steps < STEPS:
        raise optuna.TrialPruned
    return trainer.evaluate(episodes=20).mean_return


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=STEPS // 4),
)
study.optimize(objective, n_trials=8)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"Best return {study.best_value:.1f}, with {study.best_params}. {len(pruned)} trial(s) were stopped early.")
