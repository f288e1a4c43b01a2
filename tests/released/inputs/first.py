"""Writes the datasets of the first release's programs."""

import shutil
from pathlib import Path

import numpy as np

from tests import profiles
from tests.helpers import DATA, encoded, exif, json_lines, npy, picture, write_files
from tests.shards import write_parquet, write_tars


def write_datasets(root):
    sizes = [(96, 64), (64, 100), (80, 80), (301, 200), (130, 170)] * 3
    files = {}
    for n, size in enumerate(sizes):
        jpeg = encoded(picture(*size, seed=n, grain=20), quality=90, subsampling=n % 3, exif=exif(1 + n % 8))
        files[f"photos/{n}.jpg"] = jpeg[:-300] if n == 5 else jpeg
        files[f"photos/{n}.txt"] = f"photo {n}, red, blue, green\ncafé {n}, near, far\n"
        if n < 5:
            files.update({f"kohya/{2 + n % 2}_{['fox', 'owl'][n % 2]}/{n}.jpg": jpeg})
            files.update({f"latents/{name}_768px/{n}.npy": npy(np.full((4, 2, 2), n, "f")) for name in ("v1", "xl")})
    image, wide = picture(90, 70, grain=20), profiles.rgb_profile(profiles.DISPLAY_P3)
    clear = image.copy()
    clear.putalpha(picture(90, 70, 1, 20).convert("L"))
    formats = {
        "progressive.jpg": encoded(image, progressive=True),
        "grey.jpg": encoded(image.convert("L"), icc_profile=profiles.linear_grey_profile()),
        "cmyk.jpg": encoded(image.convert("CMYK")),
        "wide.jpg": encoded(image, icc_profile=wide),
        "clear.png": encoded(clear, "PNG", icc_profile=wide, exif=exif(6)),
        "palette.png": encoded(image.quantize(), "PNG", transparency=3),
        "rgb.png": encoded(image, "PNG"),
        "lossy.webp": encoded(clear, "WEBP"),
        "plain.bmp": encoded(image, "BMP"),
    }
    for name, data in formats.items():
        files.update({f"formats/{name}": data, f"formats/{Path(name).stem}.txt": name})
    pair = {"source": "formats/rgb.png", "mask": "formats/palette.png", "caption": ["an edit", "a change"]}
    pair["opaque"] = "formats/rgb.png"
    targets = ["progressive.jpg", "wide.jpg", "lossy.webp", "grey.jpg", "plain.bmp"]
    tim = [{"image_file": f"photos/{n}.jpg", "bucket": "64x32", "captions": ["a", "b", "c"]} for n in range(4)]
    files["pairs.jsonl"] = json_lines(*[{**pair, "target": f"formats/{name}"} for name in targets])
    files["set.csv"] = "image;text\n" + "".join(f"photos/{n}.jpg;row {n}\n" for n in range(7))
    write_files(root, {**files, "tim.jsonl": json_lines(*tim), "packs.json": "[[0, 3], [1, 2]]"})
    write_tars(root / "tars", each=5)
    write_parquet(root / "parquet", each=5)
    shutil.copy(DATA / "yttm.model", root)
