"""Reporting a worker's failure to the parent process."""

import pytest
import torch

from hdc_venice import InputError
from hdc_venice.utils.distributed import Cluster, run_distributed

MESSAGE_LONGER_THAN_A_PIPE = "invalid record\n" * 20_000


def raise_long_input_error():
    raise InputError(MESSAGE_LONGER_THAN_A_PIPE)


@pytest.mark.slow
def test_run_distributed_reraises_a_long_worker_error():
    with pytest.raises(InputError) as exception_info:
        run_distributed(Cluster(2), raise_long_input_error, torch.device("cpu"))
    assert str(exception_info.value) == MESSAGE_LONGER_THAN_A_PIPE
