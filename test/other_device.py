"""A device that computes on the CPU but, like CUDA, refuses to mix its tensors with the CPU's or with NumPy."""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "privateuseone"
aten = torch.ops.aten
_INDEXING = aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default


class SimulatedDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {
            "strides": cpu_tensor.stride(),
            "storage_offset": cpu_tensor.storage_offset(),
            "dtype": cpu_tensor.dtype,
        }
        tensor = cls._make_wrapper_subclass(cls, cpu_tensor.shape, device=f"{NAME}:0", **layout)
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        checked = (args[0], args[2:]) if operation in _INDEXING else () if operation == aten.copy_.default else args
        for leaf in tree_leaves((checked, kwargs)):
            assert not (isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim), f"{operation} mixes devices"
        leaving = kwargs.get("device") == torch.device("cpu")
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        inner_args, inner_kwargs = tree_map(
            lambda leaf: leaf.cpu_tensor if isinstance(leaf, cls) else leaf, (args, kwargs)
        )
        result = operation(*inner_args, **inner_kwargs)
        if operation._schema.is_mutable and result is inner_args[0]:
            return args[0]
        return tree_map(lambda leaf: cls(leaf) if isinstance(leaf, torch.Tensor) and not leaving else leaf, result)


def _create_on_cpu(operation):
    return lambda *args, **kwargs: SimulatedDeviceTensor(operation(*args, **kwargs | {"device": "cpu"}))


_setup_privateuseone_for_python_backend()
torch.privateuseone.get_amp_supported_dtype = lambda: [torch.bfloat16]
_library = torch.library.Library("aten", "IMPL")
for _name in ("empty.memory_format", "empty_strided.default", "arange.default", "arange.start", "arange.start_step"):
    _packet, _overload = _name.split(".")
    _operation = getattr(getattr(aten, _packet), _overload)
    _library.impl(_operation, _create_on_cpu(_operation), "PrivateUse1")
_library.impl(
    aten._copy_from.default, lambda source, target, *_: (target.cpu_tensor.copy_(source), target)[1], "PrivateUse1"
)
