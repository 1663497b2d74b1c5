"""An HDF5 file cannot refer to external data, or declare data that it does not store."""

import h5py
import numpy as np
import pytest

from layerserve.errors import ModelError
from tests.formats.model_files import H5_FILES, load_spec
from tests.topologies import get_weight_arrays

KERNEL_PATH = "model_weights/hidden/hidden/kernel:0"
KERNEL_SHAPE = (4, 8)


def create_external_link(file, external_path):
    file[KERNEL_PATH] = h5py.ExternalLink(external_path, "x")


def create_soft_link(file, external_path):
    file[KERNEL_PATH] = h5py.SoftLink("/model_weights")


def create_external_dataset(file, external_path):
    file.create_dataset(KERNEL_PATH, KERNEL_SHAPE, "f", external=external_path)


def create_virtual_dataset(file, external_path):
    layout = h5py.VirtualLayout(KERNEL_SHAPE, "f")
    layout[:] = h5py.VirtualSource(external_path, "x", KERNEL_SHAPE)
    file.create_virtual_dataset(KERNEL_PATH, layout)


def create_plugin_compressed_dataset(file, external_path):
    dataset = file.create_dataset(KERNEL_PATH, KERNEL_SHAPE, "f", compression=32015, allow_unknown_filter=True)
    dataset.id.write_direct_chunk((0, 0), b"x")


def create_unallocated_dataset(file, external_path):
    file.create_dataset(KERNEL_PATH, (2**20, 2**20), "f")


@pytest.mark.parametrize(
    ("create_kernel", "message"),
    [
        (create_external_link, "link"),
        (create_soft_link, "link"),
        (create_external_dataset, "external storage"),
        (create_virtual_dataset, "external storage"),
        (create_plugin_compressed_dataset, "plugin"),
        (create_unallocated_dataset, "stores none"),
    ],
)
def test_hdf5_reader_disallowed_storage_raises_model_error(tmp_path, create_kernel, message):
    external_path = str(tmp_path / "outside.h5")
    with h5py.File(external_path, "w") as file:
        file["x"] = np.ones(KERNEL_SHAPE)
    model_path = tmp_path / "model.h5"
    model_path.write_bytes(H5_FILES["model.h5"])
    with h5py.File(model_path, "r+") as file:
        del file[KERNEL_PATH]
        create_kernel(file, external_path)
    with pytest.raises(ModelError, match=message):
        load_spec({"model.h5": model_path})


def test_hdf5_reader_float32_weights_share_memory_with_file_content():
    content = H5_FILES["model.h5"]
    arrays = get_weight_arrays(load_spec({"model.h5": content})).values()
    assert all(np.shares_memory(array, np.frombuffer(content, np.uint8)) for array in arrays)
