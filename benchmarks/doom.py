import time
import hotloop as hl


def gpu_table():
    yield "| PPO on Doom | Decisions a second | Frames a second |\n|---|---|---|"
    for num_envs in (16, 32, 64):
        settings = hl.PPO(rollout_steps=32, epochs=1, minibatch_size=min(1024, 32 * num_envs))
        with hl.Trainer("VizdoomBasic-v1", settings, num_envs=num_envs, total_steps=10**7, progress=False) as trainer:
            trainer.train(5 * 32 * num_envs)
            start = time.perf_counter()
            trainer.train(20480 * 2)
            rate = 20480 * 2 / (time.perf_counter() - start)
        yield f"| {num_envs} | {rate:,.0f} | {4 * rate:,.0f} |"
