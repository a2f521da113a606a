"""Run in an environment that has `lerobot`: writes a dataset with it, and keeps what it reads back from that."""

import sys
from pathlib import Path

import numpy as np
import torch

# torchvision does not import beside a build of torch that its detection kernels were not compiled for. None is used.
if "+cpu" in torch.__version__:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

from lerobot.datasets.lerobot_dataset import LeRobotDataset

LENGTHS = (7, 12, 5, 9)
AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": AXES},
    "observation.images.wrist": {"dtype": "video", "shape": (3, 64, 64), "names": ["channels", "height", "width"]},
    "observation.images.still": {"dtype": "image", "shape": (40, 48, 3), "names": AXES},
    "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
    "observation.gripper": {"dtype": "float32", "shape": (1,), "names": None},
    "observation.points": {"dtype": "float32", "shape": (4, 2), "names": None},
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "next.success": {"dtype": "bool", "shape": (1,), "names": None},
}


def write(root):
    random = np.random.default_rng(0)
    dataset = LeRobotDataset.create("test/set", 30, FEATURES, root=root, video_backend="pyav")
    joins_episodes = hasattr(dataset, "finalize")
    if joins_episodes:  # so that some episodes share a file, and some do not
        dataset.meta.update_chunk_settings(chunks_size=1, video_files_size_in_mb=0.011, data_files_size_in_mb=0.03)
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            frame = {}
            for key, feature in FEATURES.items():
                if feature["dtype"] in ("video", "image"):
                    height, width = (feature["shape"][feature["names"].index(axis)] for axis in AXES[:2])
                    blocks = random.integers(0, 256, (4, 4, 3), np.uint8)
                    image = blocks.repeat(height // 4, 0).repeat(width // 4, 1)
                    frame[key] = image if feature["names"] == AXES else image.transpose(2, 0, 1)
                elif feature["dtype"] == "float32":
                    frame[key] = random.uniform(-1, 1, feature["shape"]).astype(np.float32)
            frame["next.done"] = np.array([step == length - 1])
            frame["next.success"] = frame["next.done"] & (episode % 2 == 0)
            task = {"task": f"task {episode % 2}"}
            dataset.add_frame(frame | task) if joins_episodes else dataset.add_frame(frame, **task)
        dataset.save_episode()
    if joins_episodes:
        dataset.finalize()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder / "set")
    read = LeRobotDataset("test/set", root=folder / "set", video_backend="pyav")
    rows = [read[i] for i in range(len(read))]
    np.savez(folder / "expected.npz", **{key: np.stack([row[key] for row in rows]) for key in FEATURES})
