"""The file size that a video container declares. FFmpeg does not check it against the real one."""

import os
import struct
import uuid
from pathlib import Path
from typing import IO

_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF  # Written by muxers that cannot seek.
_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_ASF_FILE_SIZE_OFFSET = 40  # In bytes from the start of the File Properties object.
_ASF_HEADER_BYTES = 2**16  # How much of the file is searched for that object.
_TS_PACKET_SIZES = (188, 192, 204)  # In bytes, for the variants of the MPEG transport stream.
_MP4_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"sidx")


def read_declared_size(path: Path, demuxer_name: str) -> int:
    """Return a lower bound on the size in bytes of the complete file, or 0 if it declares none."""
    readers = {
        "avi": _read_avi_size,
        "asf": _read_asf_size,
        "mov": _read_mp4_size,
        "mpegts": _read_transport_stream_size,
    }
    reader = readers.get(demuxer_name.partition(",")[0])
    if reader is None:
        return 0
    with path.open("rb") as file:
        return reader(file)


def _read_avi_size(file: IO[bytes]) -> int:
    """Sum the top-level RIFF chunks. Files over 1 GB have several."""
    end = 0
    while len(header := file.read(8)) == 8:
        chunk_type, size = struct.unpack("<4sI", header)
        if chunk_type != b"RIFF" or size == _UNKNOWN_RIFF_SIZE:
            break
        end = file.tell() + size
        file.seek(end)
    return end


def _read_asf_size(file: IO[bytes]) -> int:
    header = file.read(_ASF_HEADER_BYTES)
    if _ASF_FILE_PROPERTIES not in header:
        return 0
    offset = header.index(_ASF_FILE_PROPERTIES) + _ASF_FILE_SIZE_OFFSET
    return int.from_bytes(header[offset : offset + 8], "little")


def _read_transport_stream_size(file: IO[bytes]) -> int:
    """Round the size up to whole packets, which have a fixed size."""
    file_size = file.seek(0, os.SEEK_END)
    return min(file_size + -file_size % packet_size for packet_size in _TS_PACKET_SIZES)


def _read_mp4_size(file: IO[bytes]) -> int:
    """Sum the top-level boxes. Stops at an unknown type, as cameras append proprietary data."""
    end = 0
    file_size = file.seek(0, os.SEEK_END)
    while end + 8 <= file_size:
        file.seek(end)
        size, box_type = struct.unpack(">I4s", file.read(8))
        if size == 1:  # The size follows in 64 bits.
            size = int.from_bytes(file.read(8))
        if box_type not in _MP4_BOX_TYPES or size == 0:  # Size 0 extends to the end of the file.
            break
        end += size
    return end
