"""Describes work to cuBLASLt or cuDNN, and prints each status. Usage: cublas|cudnn|null_cudnn LIBRARY..."""

import ctypes
import sys
from ctypes import byref, c_int32, c_int64, c_size_t, c_void_p

for path in sys.argv[2:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
process = ctypes.CDLL(None)


def call(name, *arguments):
    print(name, process[name](*arguments))


def cublas():
    bf16, fp32, compute_32f, transpose_a, rows, columns, batch = 14, 0, 68, 3, 2, 3, 5

    def on_stack(kind, *arguments):
        space = (c_int64 * 64)()
        size = {"MatrixLayout": 64, "MatmulDesc": 256}[kind]
        call(f"cublasLt{kind}Init_internal", space, c_size_t(size), *map(c_int64, arguments))
        return space

    def change(kind, descriptor, attribute, value):
        call(
            f"cublasLt{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value))
        )

    operation = on_stack("MatmulDesc", compute_32f, fp32)
    a, b, d = (on_stack("MatrixLayout", bf16, m, n, m) for m, n in [(8, 32), (32, 16), (8, 16)])

    def multiply():
        before = [bytes(descriptor) for descriptor in (operation, a, b, d)]
        call("cublasLtMatmul", None, operation, None, None, a, None, b, None, None, d, None, d, *[None] * 4)
        print("untouched", before == [bytes(descriptor) for descriptor in (operation, a, b, d)])

    multiply()
    change("MatmulDesc", operation, transpose_a, c_int32(1))
    change("MatrixLayout", a, rows, c_int64(64))
    change("MatrixLayout", a, columns, c_int64(8))
    change("MatrixLayout", d, batch, c_int32(5))
    multiply()


# Attribute types.
HANDLE, DATA_TYPE, INT64, CHAR, DESCRIPTOR = 0, 1, 3, 24, 15


def describe(kind, attributes, finalize=True):
    descriptor = c_void_p()
    call("cudnnBackendCreateDescriptor", kind, byref(descriptor))
    for name, (element, *values) in attributes.items():
        array = ({DATA_TYPE: c_int32, INT64: c_int64}.get(element, c_void_p) * len(values))(*values)
        call("cudnnBackendSetAttribute", descriptor, name, element, c_int64(len(values)), array)
    if finalize:
        call("cudnnBackendFinalize", descriptor)
    return descriptor


def tensor(number, rows, columns):
    shape = {902: (INT64, 2, rows, columns), 903: (INT64, rows * columns, columns, 1)}
    return describe(17, {900: (INT64, 16), 901: (DATA_TYPE, 9), 906: (INT64, number), **shape})


def graph(m, n, k):
    """Its tensors are destroyed early, and others take their addresses."""
    parts = [tensor(1, m, k), tensor(2, k, n), tensor(3, m, n), describe(18, {1500: (DATA_TYPE, 0)})]
    matmul = describe(19, {1520 + i: (DESCRIPTOR, part) for i, part in enumerate(parts)})
    for part in parts:
        call("cudnnBackendDestroyDescriptor", part)
    for number in range(3):
        tensor(number, 7, 7)
    return describe(15, {801: (DESCRIPTOR, matmul)})


def cudnn():
    engine = describe(2, {1300: (DESCRIPTOR, graph(8, 16, 32))}, finalize=False)
    configuration = describe(3, {300: (DESCRIPTOR, engine)}, finalize=False)
    plan = describe(5, {401: (DESCRIPTOR, configuration)}, finalize=False)
    call("cudnnBackendExecute", None, plan, describe(16, {}, finalize=False))


def null_cudnn():
    """A plan from heuristics, then the same one restored from JSON, which has no graph."""
    handle, text = c_void_p(), ctypes.create_string_buffer(4096)
    call("cudnnCreate", byref(handle))
    heuristics = describe(4, {201: (DESCRIPTOR, graph(8, 16, 32))})
    configuration = describe(3, {}, finalize=False)
    call("cudnnBackendGetAttribute", heuristics, 202, DESCRIPTOR, c_int64(1), None, byref(configuration))
    plan, pack = describe(5, {401: (DESCRIPTOR, configuration)}), describe(16, {})
    call("cudnnBackendExecute", handle, plan, pack)
    call("cudnnBackendGetAttribute", plan, 405, CHAR, c_int64(len(text)), None, text)
    call("cudnnBackendDestroyDescriptor", plan)
    restored = describe(5, {}, finalize=False)
    call("cudnnBackendSetAttribute", restored, 405, CHAR, c_int64(len(text)), text)
    call("cudnnBackendFinalize", restored)
    call("cudnnBackendExecute", handle, restored, pack)


globals()[sys.argv[1]]()
