"""The named models, and the sources of their files.

`starter` is the small pretrained model for COCO's categories, and `hdc-open` extends it to any name
with SigLIP 2. The "-sam" variants refine mask outlines with SAM 2. CoHD is the name under which
HDC's authors released their checkpoints.
"""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hdc_venice import hub
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import get_cache_directory
from hdc_venice.utils.hashing import hash_file, hash_json

OPEN_MODEL = "hdc-open"
STARTER_MODEL = "starter"
DEFAULT_MODEL = OPEN_MODEL
OPEN_SAM_MODEL = "hdc-open-sam"
STARTER_SAM_MODEL = "starter-sam"
# For each "-sam" variant, the model whose masks SAM refines.
HOST_BY_SAM_MODEL = {OPEN_SAM_MODEL: OPEN_MODEL, STARTER_SAM_MODEL: STARTER_MODEL}
SIGLIP_SIZE = "1.5 GB"
OPEN_FILE = Path(__file__).with_name("hdc-open.pth")
STARTER_FILE = Path(__file__).with_name("starter.pth")
PACKAGED_FILES = {OPEN_MODEL: OPEN_FILE, STARTER_MODEL: STARTER_FILE}
COHD_REPOSITORY = "RobertLuo1/CoHD"
COHD_FILES = {
    "cohd-swin-t": "CoHD_grefcoco_swin_tiny.pth",
    "cohd-swin-b": "CoHD_grefcoco_swin_base.pth",
}
_WEIGHTS_FILENAME = "model.safetensors"


class NamedModel(NamedTuple):
    """The description of a model that `hdc-venice models` prints."""

    size: str
    source: str
    metrics: str


MODELS = {
    OPEN_MODEL: NamedModel(
        f"The starter's, 4.5 MB in the package, and {SIGLIP_SIZE} of SigLIP 2 that download once",
        "Trained by us on 1,500 ADE20K and clothing images, for research and evaluation",
        "58.2 mIoU on a sample of ADE20K's seen names, and 51.2 on names that it never trained on",
    ),
    OPEN_SAM_MODEL: NamedModel(
        "That of hdc-open, and 156 MB of SAM 2.1 tiny that download once",
        "hdc-open with SAM's outlines, for research and evaluation",
        "4 points more mIoU than hdc-open on val samples of things and garments",
    ),
    STARTER_MODEL: NamedModel(
        "47 million weights: 7 MB in the package, and 180 MB of encoders that download once",
        "Trained by us on 3,589 COCO images, for research and evaluation",
        "57.8 mIoU on a 75-image sample of RefCOCO, and 55.7 gIoU on a 55-image sample of gRefCOCO",
    ),
    STARTER_SAM_MODEL: NamedModel(
        "79 million weights: the starter's, and 156 MB of SAM 2.1 tiny that download once",
        "The starter with SAM's outlines, for research and evaluation",
        "58.3 mIoU on a 90-image val sample of RefCOCO, where the starter has 55.7",
    ),
    "cohd-swin-t": NamedModel(
        "185 million weights",
        f"The HDC authors' checkpoint, from {COHD_REPOSITORY}",
        "Not measured by us",
    ),
    "cohd-swin-b": NamedModel(
        "249 million weights",
        f"The HDC authors' checkpoint, from {COHD_REPOSITORY}",
        "Not measured by us",
    ),
}


class HubFile(NamedTuple):
    """The weights of a frozen encoder, which a named model leaves on the Hugging Face hub."""

    repository: str
    revision: str
    sha256: str

    @classmethod
    def from_latest(cls, repository: str) -> "HubFile":
        """Pin the current revision of `repository`."""
        path = _download_encoder(repository, "main")
        # The hub's cache names the directory of a snapshot after its commit.
        return cls(repository, revision=path.parent.name, sha256=hash_file(path).hex())

    def download_directory(self, other_filenames: Sequence[str] = ()) -> Path:
        """Return the directory of the verified weights. Once cached, they need no network.

        Args:
            other_filenames: further files of the same revision to download into it.
        """
        path = _download_encoder(self.repository, self.revision, other_filenames)
        if not _has_digest(path, self.sha256):
            command = _format_download_command(self.repository, self.revision)
            raise InputError(
                f"{path}: these are not the weights of {self.repository} that the model was "
                f"trained on. Download them again: {command} --force-download"
            )
        return path.parent


SIGLIP_FILE = HubFile(
    "google/siglip2-base-patch16-224",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
)
SAM_FILE = HubFile(
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
)


def download_cohd(name: str) -> Path:
    """Download one of the authors' checkpoints, with their tables of count classes."""
    filename = COHD_FILES[name]

    def format_error(cause: str) -> str:
        return (
            f"{name}: could not download {filename} from https://huggingface.co/{COHD_REPOSITORY} "
            f"({cause}). Download that file, and give its path instead of the name"
        )

    patterns = [f"*{filename}", "*cateid2coco.json", "*cocoidtosuper.json"]
    with hub.translate_download_errors(format_error):
        directory = hub.download_snapshot(COHD_REPOSITORY, patterns)
        return next(directory.rglob(filename))


def _has_digest(path: Path, sha256: str) -> bool:
    """Verify a file. A marker in the cache avoids hashing it again until it is modified."""
    status = path.stat()
    key = hash_json([str(path.resolve()), status.st_size, status.st_mtime_ns, sha256])
    marker_path = get_cache_directory() / "verified" / key
    with contextlib.suppress(OSError):
        if marker_path.exists():
            return True
    if hash_file(path).hex() != sha256:
        return False
    with contextlib.suppress(OSError):  # The cache may be read-only.
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
    return True


def _download_encoder(repository: str, revision: str, other_filenames: Sequence[str] = ()) -> Path:
    """Return the path of the weights."""

    def format_error(cause: str) -> str:
        cache_directory = shlex.quote(str(hub.get_hub_cache_directory()))
        command = _format_download_command(repository, revision, other_filenames)
        return (
            f"the encoder {repository} is not on this machine, and could not be downloaded "
            f"({cause}). On a machine with a network, run "
            f"`{command} --cache-dir hub`. Transfer the "
            "whole directory `hub` to this machine, as its symbolic links point within it, and run "
            f"`mkdir -p {cache_directory} && cp -R hub/. {cache_directory}`"
        )

    with hub.translate_download_errors(format_error):
        for filename in other_filenames:
            hub.download_file(repository, filename, revision=revision)
        return Path(hub.download_file(repository, _WEIGHTS_FILENAME, revision=revision))


def _format_download_command(
    repository: str, revision: str, other_filenames: Sequence[str] = ()
) -> str:
    filenames = " ".join([_WEIGHTS_FILENAME, *other_filenames])
    return f"hf download {repository} {filenames} --revision {revision}"
