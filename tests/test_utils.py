import csv
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from mtlspeech.errors import InputError
from mtlspeech.utils.csv_files import read_table
from mtlspeech.utils.devices import set_float32_precision
from mtlspeech.utils.runtime import iterate_batches, map_items_in_threads


@pytest.fixture
def thread_count():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(8)
    yield 8
    torch.set_num_threads(previous_count)


def get_default_thread_count():
    """Return the number of torch threads that a new Python thread starts with."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def test_batch_ends_when_it_reaches_min_size():
    assert list(iterate_batches([1, 2, 9, 4, 0, 3], float, 4)) == [[1, 2, 9], [4], [0, 3]]


def test_threads_preserve_the_order_of_items(thread_count):
    assert list(map_items_in_threads(str, range(50))) == list(map(str, range(50)))


def test_only_workers_have_a_reduced_thread_count(thread_count):
    worker_counts = map_items_in_threads(lambda _: torch.get_num_threads(), range(50))
    assert next(worker_counts) == 2
    assert torch.get_num_threads() == get_default_thread_count() == thread_count
    assert set(worker_counts) == {2}


def test_worker_exception_reaches_the_caller(thread_count):
    with pytest.raises(ValueError, match="'x'"):
        list(map_items_in_threads(int, "123x567"))
    assert get_default_thread_count() == thread_count


def test_read_table_accepts_a_long_cell_and_restores_the_field_size_limit(tmp_path, request):
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit(100)))
    path, cell = tmp_path / "table.csv", "x" * 101
    path.write_text(f"path,label\n{cell},a\n")
    assert read_table(path, "utf-8", ["path"]).rows == [(2, [cell, "a"])]
    assert csv.field_size_limit() == 100

    path.write_text(f'path,label\n"{cell},a\n')
    with pytest.raises(InputError, match="line 2: a quotation mark"):
        read_table(path, "utf-8", ["path"])
    assert csv.field_size_limit() == 100


@pytest.mark.parametrize("initial", ["highest", "high", "medium"])
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_precision_is_readable_and_restored(initial, precision):
    with set_float32_precision("ieee"):  # restores the setting for other tests
        torch.set_float32_matmul_precision(initial)
        with set_float32_precision(precision):
            flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
            assert flags == (precision == "tf32",) * 2
        assert torch.get_float32_matmul_precision() == initial
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.cudnn.allow_tf32
