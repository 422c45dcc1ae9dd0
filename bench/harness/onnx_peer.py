"""onnxruntime's two 4-bit products. They need `onnxruntime` and `onnx`."""

from collections.abc import Callable

import onnx
import onnxruntime
import torch
from torch import Tensor

from nf4fuse import NF4Weight, threads

Product = Callable[[Tensor], Tensor]


def nf4(weight: NF4Weight) -> Product:
    """The same bytes, with float32 activations."""
    return _session("MatMulBnb4", weight, weight.packed, weight.absmax, quant_type=1)


def int4(weight: NF4Weight) -> Product:
    """The values rounded again, to even steps; it rounds its activations to 8 bits."""
    blocks = weight.dequantize().view(weight.shape[0], -1, 64)
    steps = blocks.abs().amax(-1, keepdim=True) / 7
    codes = (blocks / steps).round().add(8).to(torch.uint8)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return _session("MatMulNBits", weight, packed, steps.flatten(), bits=4, accuracy_level=4)


def _session(op: str, weight: NF4Weight, packed: Tensor, scales: Tensor, **more: int) -> Product:
    helper, (N, K), domain = onnx.helper, weight.shape, "com.microsoft"
    node = helper.make_node(
        op, ["x", "packed", "scales"], ["y"], domain=domain, K=K, N=N, block_size=64, **more
    )
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    constants = [
        onnx.numpy_helper.from_array(tensor.numpy(), name)
        for name, tensor in (("packed", packed), ("scales", scales))
    ]
    graph = helper.make_graph([node], op, [x], [y], constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Each copy of the weights has threads of its own, which would spin on everyone else's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # it would map fresh memory on each copy's second call
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def product(x: Tensor) -> Tensor:
        threads.end_idle()  # and torch's would spin on its cores
        return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    return product
