"""Small LeRobot datasets whose every frame, state and action says which step it is. The videos are lossless."""

import io
import json

import numpy as np
import pytest

av, pa, pq = map(pytest.importorskip, ("av", "pyarrow", "pyarrow.parquet"))

FPS, SIDE = 10, 36
CAMERA, STATE = "observation.images.top", "observation.state"
LOSSLESS = {"crf": "0", "g": "5", "preset": "ultrafast"}


def picture(row, side=SIDE):
    image = np.zeros((side, side, 3), np.uint8)
    image[..., 0], image[..., 1], image[: side // 2, :, 2] = row % 256, row // 256, 200
    return image


def rows_shown(images, channels_first=False):
    """The inverse of `picture`."""
    pixel = np.asarray(images[..., 0, 0] if channels_first else images[..., 0, 0, :]).astype(int)
    return pixel[..., 0] + 256 * pixel[..., 1]


def write_video(path, rows, ticks=None, side=SIDE, codec=LOSSLESS, **options):
    """A key frame comes every 5 frames. `ticks` are the frames' times, in tenths of a step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264rgb", 10 * FPS, options=codec)
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = side, side, "rgb24", 1
        for i, row in enumerate(rows):
            frame = av.VideoFrame.from_ndarray(picture(row, side))
            frame.pts = 10 * i if ticks is None else ticks[i]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def png(row):
    pytest.importorskip("PIL.Image").fromarray(picture(row)).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=4)


def write_lerobot(folder, lengths=(4, 7, 5), version="v2.1", camera="video", first_row=0, **columns):
    """In v3.0, two episodes share each file. `columns` adds or replaces some, over all the rows."""
    episode, starts = np.repeat(np.arange(len(lengths)), lengths), np.cumsum([0, *lengths])
    frame, rows = np.arange(len(episode)) - starts[episode], first_row + np.arange(len(episode))
    table = {
        STATE: np.float32([rows, episode]).T.tolist(),
        "action": np.float32([np.sin(rows), np.cos(rows)]).T.tolist(),
        "timestamp": np.float32(frame / FPS),
        "frame_index": frame,
        "episode_index": episode,
        "task_index": episode % 2,
    } | columns
    features = {key: {"dtype": "float32"} for key in table} | ({CAMERA: {"dtype": camera}} if camera else {})
    table |= {CAMERA: [png(row) for row in rows]} if camera == "image" else {}
    chunk, file = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
    if version == "v3.0":
        chunk, file = "chunk-{chunk_index:03d}", "file-{file_index:03d}"
    paths = {"data_path": f"data/{chunk}/{file}.parquet", "video_path": f"videos/{chunk}/{{video_key}}/{file}.mp4"}
    info = {"codebase_version": version, "fps": FPS, "total_episodes": len(lengths), "chunks_size": 2}
    (folder / "meta").mkdir(parents=True, exist_ok=True)
    (folder / "meta/info.json").write_text(json.dumps(info | paths | {"features": features}, indent=4))

    entries, per_file = [], 2 if version == "v3.0" else 1
    for number, length in enumerate(lengths):
        first = number - number % per_file
        indices = {"chunk_index": 0, "file_index": number // per_file}
        fields = indices | {"episode_chunk": number // 2, "episode_index": number, "video_key": CAMERA}
        if number == first:
            span = slice(starts[first], starts[min(first + per_file, len(lengths))])
            write_table(folder / paths["data_path"].format(**fields), {key: x[span] for key, x in table.items()})
            if camera == "video":
                write_video(folder / paths["video_path"].format(**fields), rows[span])
        entries.append({"episode_index": number, "tasks": [("lift", "drücken")[number % 2]], "length": int(length)})
        if version == "v3.0":
            times = (starts[number : number + 2] - starts[first]) / FPS
            entries[-1] |= {f"{part}/{key}": x for part in ("data", f"videos/{CAMERA}") for key, x in indices.items()}
            entries[-1] |= {f"videos/{CAMERA}/from_timestamp": times[0], f"videos/{CAMERA}/to_timestamp": times[1]}
    if version == "v3.0":
        write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(entries))
    else:
        lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)
        (folder / "meta/episodes.jsonl").write_text("".join(lines), "utf-8")
    return folder
