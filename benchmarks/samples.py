"""Real inputs for judging low precision, and the measure of agreement on them."""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

CALIBRATION_PHOTOGRAPHS = (
    *("astronaut.png", "camera.png", "coins.png", "grass.png"),
    *("horse.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg"),
)
TEST_PHOTOGRAPHS = ("chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
MORE_PHOTOGRAPHS = ("brick.png", "clock_motion.png", "gravel.png", "moon.png", "page.png")

_BOOKS = "golang-github-klauspost-compress-dev"  # which has them as test data

SENTENCES = (
    "The cat slept on the warm windowsill all afternoon.",
    "A kitten dozed in the sun by the window.",
    "Our dog barks whenever the post arrives.",
    "The train to the coast was an hour late.",
    "Rail services were delayed by a signal failure.",
    "She cycles to work unless it snows.",
    "Interest rates rose for the third time this year.",
    "The central bank made borrowing dearer again.",
    "He lost most of his savings on one share.",
    "Knead the dough until it stops sticking.",
    "Bread needs time to rise before it is baked.",
    "The soup wants more salt.",
    "The compiler keeps the sums in registers.",
    "A cache miss costs hundreds of cycles.",
    "Heavy rain is expected in the hills tonight.",
    "The forecast says that storms will arrive after dark.",
)


def photographs(names: tuple[str, ...]) -> list[tuple[torch.Tensor]]:
    """Some that scikit-image ships, cropped and normalised as for ImageNet."""
    from PIL import Image, ImageOps  # type: ignore[import-not-found, unused-ignore]

    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise SystemExit("The photographs come with scikit-image: pip install scikit-image")
    images = (Image.open(Path(package.origin).parent / "data" / name) for name in names)
    pixels = np.stack([ImageOps.fit(each.convert("RGB"), (224, 224)) for each in images]) / 255
    normal = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return [
        (each[None],) for each in torch.from_numpy(normal).float().permute(0, 3, 1, 2).contiguous()
    ]


def books() -> tuple[str, str]:
    """Twain's "Tom Sawyer", and the opening of Newton's "Opticks", from a Debian package."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run(["apt-get", "download", _BOOKS], cwd=folder, check=True)
            subprocess.run(["dpkg", "-x", *Path(folder).glob("*.deb"), folder], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"Cannot fetch Debian's {_BOOKS} ({error}): pass --texts") from None
        twain, newton = (
            max((each.read_text() for each in Path(folder).rglob(name)), key=len)
            for name in ("Mark.Twain-Tom.Sawyer.txt", "Isaac.Newton-Opticks.txt")
        )
    return twain[twain.index("CHAPTER I") :], newton


def similarity(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The cosine, once each row has lost its mean."""
    centred = [(each - each.mean(-1, keepdim=True)).flatten() for each in (ours, theirs)]
    return float(torch.cosine_similarity(centred[0].double(), centred[1].double(), 0))
