import pytest

from gpuvigil.formats.slurm.jobs import gres_indexes, jobs_between


def test_jobs_that_had_ended_or_not_begun_are_left_out():
    squeue = "7 7 1 99\n8 8 1 100\n12 9_3 N/A NONE\n13 13+1 102 5000\n14 14 103 5000\nsqueue: odd\n"
    assert jobs_between(squeue, 100, 102) == {"8": "8", "12": "9_3", "13": "13+1"}


@pytest.mark.parametrize(
    ("detail", "indexes"),
    [
        ("     Nodes=gpu[1-3] CPU_IDs=0 Mem=0 GRES=gpu:h100:4(IDX:0-2,5)", {0, 1, 2, 5}),
        ("     Nodes=gpu2 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:3),gpu(IDX:1)", {1}),
        ("     Nodes=gpu22 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)", set()),
        ("     Nodes=gpu2 CPU_IDs=0 Mem=0 GRES=shard:1(IDX:0)", set()),
        ("   TresPerJob=gres/gpu:2", set()),
        ("     Nodes=gpu2 CPU_IDs=0 Mem=0 GRES=\n   Partition=gpu TRES=cpu=1", None),
    ],
)
def test_the_gpus_of_a_job(detail, indexes):
    assert gres_indexes(f"JobId=7 JobName=x\n{detail}\n", "gpu2") == indexes
