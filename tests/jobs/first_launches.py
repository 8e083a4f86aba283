"""Launches kernels for the first time in every way, since that is when the shim asks the driver about one.

Its account has a digest of each result, and each error that it found pending without having caused it.
"""

import ctypes
import hashlib
from concurrent.futures import ThreadPoolExecutor

import ranks
import torch
from hazards import library
from witness import Witness

OPERATIONS = ["abs", "cos", "erf", "exp", "relu", "sigmoid", "sin", "sqrt", "sum", "tanh"]
PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry store(.param .u64 place, .param .u32 value) {
  .reg .u64 %address;
  .reg .u32 %word;
  ld.param.u64 %address, [place];
  ld.param.u32 %word, [value];
  cvta.to.global.u64 %address, %address;
  st.global.u32 [%address], %word;
  ret;
}
.visible .entry idle() { ret; }
"""
witness = Witness()
results, errors = witness.facts["results"], witness.facts["pending_errors"] = {}, []


def note(name, result):
    if error := library("cudart").cudaPeekAtLastError():
        errors.append(f"{name}: {error}")
    results[name] = hashlib.sha256(repr(result.tolist()).encode()).hexdigest()


def numbers(dtype):
    return torch.linspace(0.1, 4, 256).to(dtype).cuda()


def through_the_runtime(dtype):
    with torch.cuda.stream(torch.cuda.Stream()):
        values = numbers(dtype)
        for name in OPERATIONS:
            note(f"{name} of {dtype}", getattr(torch, name)(values))


def in_a_capture():
    values, graph = numbers(torch.float32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = values.log().floor().reciprocal().neg()
    graph.replay()
    note("graph", result)


def through_the_driver():
    """With a CUfunction, where the runtime has a CUkernel, and once with no arguments at all."""
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    result = torch.zeros(1, dtype=torch.int32).cuda()
    values = ctypes.c_uint64(result.data_ptr()), ctypes.c_uint32(42)
    arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    assert driver.cuModuleLoadData(ctypes.byref(module), PTX) == 0
    for name, pointers in (b"store", arguments), (b"idle", None):
        assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, name) == 0
        assert driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, pointers, None) == 0
    note("driver", result)
    assert driver.cuModuleUnload(module) == 0


def in_a_backward_pass():
    values = numbers(torch.float32).requires_grad_()
    torch.nn.functional.gelu(values).softmax(0).square().sum().backward()
    note("backward", values.grad)


if __name__ == "__main__":
    ranks.join()
    through_the_runtime(torch.float32)
    with ThreadPoolExecutor(4) as threads:  # Two of them race for the same kernels.
        list(threads.map(through_the_runtime, [torch.float16, torch.float16, torch.bfloat16, torch.float64]))
    in_a_capture()
    through_the_driver()
    in_a_backward_pass()
    witness.write()
