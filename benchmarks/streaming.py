"""Training from a LeRobot video dataset of ten times the allowed memory, against the same dataset in memory.

    python benchmarks/streaming.py FOLDER [--algorithm bc] [--device cpu] [--memory BYTES] [--updates N]

The dataset is written into FOLDER if it is not there: moving shapes on a noisy ground, as AV1 with LeRobot's settings.
Each run has a process of its own, so that its memory can be read. The two take turns, a stretch of updates at a time,
so that a slow spell of the machine hits both.
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from timing import machine

import hotloop as hl

SIDE, FPS, STEPS, CAMERA = 96, 10, 125, "observation.image"  # as PushT's
DISTINCT_EPISODES, STRETCHES = 8, 10


def write_video(path, positions, random):
    path.parent.mkdir(parents=True, exist_ok=True)
    ground = random.integers(60, 160, (SIDE // 4, SIDE // 4, 3)).repeat(4, 0).repeat(4, 1)
    with av.open(path, "w") as container:
        stream = container.add_stream("libsvtav1", FPS, options={"g": "2", "crf": "30", "preset": "12"})
        stream.width, stream.height, stream.pix_fmt = SIDE, SIDE, "yuv420p"
        for y, x in (40 + 35 * positions).astype(int):
            image = np.uint8(ground + random.integers(0, 8, ground.shape))
            image[y : y + 16, x : x + 16] = 250, 40, 40
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


def write_dataset(folder, episodes):
    """A few videos are encoded, and the others are copies, which cost as much to decode."""
    info = {"codebase_version": "v2.1", "fps": FPS, "total_episodes": episodes, "chunks_size": 1000}
    info |= {"data_path": "data/{episode_index}.parquet", "video_path": "videos/{episode_index}.mp4"}
    info["features"] = {CAMERA: {"dtype": "video"}} | {
        key: {"dtype": "float32"} for key in ("observation.state", "action")
    }
    for name in ("meta", "data"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(episodes):
        random, video = np.random.default_rng(number % DISTINCT_EPISODES), folder / f"videos/{number}.mp4"
        path = np.sin(np.arange(STEPS + 1)[:, None] * random.uniform(0.05, 0.2, 2))
        if number < DISTINCT_EPISODES:
            write_video(video, path[:-1], random)
        else:
            video.write_bytes(video.with_stem(str(number % DISTINCT_EPISODES)).read_bytes())
        rows = {"observation.state": path[:-1].tolist(), "action": path[1:].tolist(), "episode_index": [number] * STEPS}
        rows |= {"frame_index": np.arange(STEPS), "timestamp": np.arange(STEPS) / FPS}
        pq.write_table(pa.table(rows), folder / f"data/{number}.parquet")
    lines = (json.dumps({"episode_index": number, "length": STEPS}) + "\n" for number in range(episodes))
    (folder / "meta/episodes.jsonl").write_text("".join(lines))
    (folder / "meta/info.json").write_text(json.dumps(info))


def run(args, memory, pipe):
    """Trains for a stretch whenever it is told to, and answers with its seconds, processor seconds and bytes."""
    torch.set_num_threads(args.threads)
    dataset = hl.load_dataset(args.folder, memory=memory, refresh=args.refresh)
    algorithm = {"bc": hl.BC, "fmq": hl.FMQ}[args.algorithm](batch_size=args.batch_size)
    options = {"pretrain_updates": args.updates + 10, "log_every": 10**9, "device": args.device, "progress": False}
    trainer = hl.Trainer(None, algorithm, dataset=dataset, **options)
    trainer.pretrain(10)
    pipe.send(dataset.is_streamed)
    while pipe.recv():
        wall, processor = time.perf_counter(), time.process_time()
        trainer.pretrain(args.updates // STRETCHES)  # which ends by reading the device
        on_card = torch.cuda.max_memory_allocated() if trainer.device.type == "cuda" else 0
        held = psutil.Process().memory_info().rss + on_card
        pipe.send((time.perf_counter() - wall, time.process_time() - processor, held))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--algorithm", choices=["bc", "fmq"], default="bc")
    parser.add_argument("--device", default="cpu")
    for name, default in {"memory": 10**8, "updates": 2400, "batch-size": 32, "refresh": 16, "threads": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    episodes = -(-10 * args.memory // (STEPS * SIDE * SIDE * 3))
    if not (args.folder / "meta/info.json").exists():
        write_dataset(args.folder, episodes)

    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, memory in {"streamed": args.memory, "in memory": 2**40}.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=run, args=(args, memory, theirs)).start()
        theirs.close()
        assert pipes[name].recv() == (name == "streamed")
    results = {name: [] for name in pipes}
    for _ in range(STRETCHES):
        for name, pipe in pipes.items():
            pipe.send(True)
            results[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)

    frames = hl.load_dataset(args.folder).slots.obs[CAMERA]
    print(f"{machine(args.device)}; {frames.nbytes / 1e6:,.0f} MB of frames, {args.memory / 1e6:,.0f} MB allowed")
    print(f"{args.updates:,} updates make {args.updates * args.refresh / len(frames):.1f} passes over the files")
    rates = {name: args.updates / np.array(rows)[:, :2].sum(0) for name, rows in results.items()}
    for name, rows in results.items():
        megabytes = " ".join(f"{row[2] / 1e6:.0f}" for row in rows)
        print(
            f"{name}: {rates[name][0]:.1f} updates a second, {rates[name][1]:.1f} a processor second; MB: {megabytes}"
        )
    by_clock, by_processor = rates["streamed"] / rates["in memory"]
    print(f"Streaming has {by_clock:.0%} of the speed by the clock, and {by_processor:.0%} by processor time.")


if __name__ == "__main__":
    main()
