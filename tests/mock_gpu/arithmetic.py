"""The values that the mock's kernels do not compute.

Each op first runs through torch's real CUDA code, which checks it, allocates its results and launches nothing of
effect. It then runs on CPU aliases of the same memory. Triton kernels go to the interpreter, also when they are
replayed, and the extension's to the emulator. A capture records that work and the graph repeats it, so a stale
address or value shows.
"""

import collections
import contextlib
import functools
import itertools
import math
import re
import weakref
from unittest import mock

import torch
import triton
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fusedformer import _torch_compat
from fusedformer.adapters import comparing
from fusedformer.kernels.launching import bound, tiles
from fusedformer.testing import interpreter
from tests.mock_gpu import driver

CPU = torch.device("cpu")
aten = torch.ops.aten

_NO_ARITHMETIC = re.compile(
    r"(new_)?empty.*|resize_.*|set_|record_stream|_?pin_memory|_unsafe_view|lift_fresh|sym_.*|is_.*|_has_.*"
    r"|_fused_sdp_choice|_nested_(view|get).*|_efficientzerotensor|_cudnn_attention_.*"
)
# CUDA sums these in fp32, and takes mixed dtypes that the CPU refuses.
_IN_FP32 = {"mm", "addmm", "bmm", "native_layer_norm", "native_layer_norm_backward"}

_captured = collections.defaultdict(list)  # by capture: the (name, work, addresses) of each node
_graphs = weakref.WeakKeyDictionary()
_draws = {}  # by op and shapes: how far it moves the generator
_replay = {"seed": 0, "offset": 0}  # the generator's state within the graph that is being replayed


def _alias(value, addresses):
    """The same memory as a CPU tensor that does not own it. Its address is added to `addresses`."""
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    storage = value.untyped_storage()
    if not value.is_cuda and driver.place_of(storage.data_ptr()) != driver.PINNED:
        is_baked_in = value.dim() == 0 and driver.current_capture()  # it travels as a kernel's argument
        return value.clone() if is_baked_in else value
    addresses.append(storage.data_ptr())
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    blank = torch.empty(0, dtype=value.dtype, device=CPU)
    return blank.set_(memory, value.storage_offset(), value.shape, value.stride())


def _submit(name, work, addresses):
    if capture := driver.current_capture():
        _captured[capture].append((name, work, addresses))
    else:
        work()


def _widened(values):
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype in (torch.float16, torch.bfloat16) else x, values)


def _attention(op, args, kwargs):
    """Any of SDPA's CUDA kernels, forward or backward, without dropout."""
    given = {argument.name: argument.default_value for argument in op._schema.arguments}
    given |= dict(zip(given, _widened(args), strict=False)) | kwargs
    grad_out = _widened(args[0]) if "backward" in op.name() else None
    is_packed = not op.overloadpacket.__name__.startswith("_scaled_dot_product")
    return _packed_attention(given, grad_out) if is_packed else _dense_attention(given, grad_out)


def _packed_attention(given, grad_out):
    """Self-attention. Rows past the last offset, which the real kernels leave unwritten, get NaN."""
    offsets = given.get("cum_seq_q", given.get("cu_seqlens_q")).tolist()
    operands = [given[name].flatten(0, -3) for name in ("query", "key", "value")]
    results = [torch.full_like(x, math.nan) for x in (operands[:1] if grad_out is None else operands)]
    causal = bool(given.get("is_causal", given.get("custom_mask_type")))
    for start, end in itertools.pairwise(offsets):
        q, k, v = (x[None, start:end].transpose(1, 2) for x in operands)
        grad = None if grad_out is None else grad_out.flatten(0, -3)[None, start:end].transpose(1, 2)
        found = _dense_attention({"query": q, "key": k, "value": v, "scale": given["scale"], "is_causal": causal}, grad)
        for result, heads in zip(results, found, strict=False):
            result[start:end] = heads[0].transpose(0, 1)
    return results


def _dense_attention(given, grad_out):
    q = given["query"]
    group = given["query"].shape[1] // given["key"].shape[1]
    k, v = (given[name].repeat_interleave(group, 1) for name in ("key", "value"))
    scale = given["scale"] or q.shape[-1] ** -0.5
    scores = q @ k.mT * scale + (0 if given.get("attn_bias") is None else given["attn_bias"])
    if given["is_causal"]:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool, device=CPU).triu(1), -math.inf)
    weights = aten._safe_softmax(scores, -1)
    if grad_out is None:
        return (weights @ v,)
    grad_weights = grad_out @ v.mT
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
    grad_k, grad_v = (x.unflatten(1, (-1, group)).sum(2) for x in (grad_scores.mT @ q * scale, weights.mT @ grad_out))
    return grad_scores @ k * scale, grad_k, grad_v, grad_scores


def _on_cpu(op, args, kwargs):
    """The op's result, also where only CUDA has a kernel for these arguments."""
    name = op.overloadpacket.__name__
    if name.startswith(("_scaled_dot_product", "_flash_attention", "_efficient_attention")):
        return _attention(op, args, kwargs)
    if name in ("mm", "addmm", "bmm") and op._overloadname.startswith("dtype"):
        factors = {key: value for key, value in kwargs.items() if key in ("alpha", "beta")}
        result = getattr(torch, name)(*_widened([x for x in args if isinstance(x, Tensor)]), **factors)
        return kwargs["out"].copy_(result) if "out" in kwargs else result
    if name in ("_softmax", "_log_softmax") and not kwargs:
        return op(_widened(args[0]), args[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        grad, out = _widened(args[:2])
        return op(grad, out, args[2], out.dtype)
    if name.startswith("_fused_rms_norm"):
        return torch._decomp.decomposition_table[op](*_widened(args), **kwargs)
    if name == "_foreach_copy_":
        return [to.copy_(source) for to, source in zip(*args[:2], strict=True)]
    if name in _IN_FP32 and not op._schema.is_mutable:
        args = _widened(args)
    return op(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})


def _launch(op, args, kwargs):
    """Runs torch's CUDA code. Returns its result, and whether it read device memory, which held no answer yet."""
    library = driver.library()
    reads = library.mock_host_reads()
    result = None
    library.mock_mute_copies(True)
    try:
        result = op(*args, **kwargs)
    except (RuntimeError, IndexError):
        if driver.current_capture() or library.mock_host_reads() == reads:
            raise
    finally:
        library.mock_mute_copies(False)
    return result, library.mock_host_reads() != reads


def _seeded(work, state, draws):
    """`work`, with random numbers that follow from the CUDA generator's `state`, or in a graph from the replay's."""

    def run():
        seed, offset = state or (_replay["seed"], _replay["offset"])
        _replay["offset"] += 0 if state else draws
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((seed, offset)) % 2**32)
            work()

    return run


def _default_generator():
    index = torch.cuda.current_device()
    return torch.cuda.default_generators[index]


def _compute(op, args, kwargs):
    name = op.overloadpacket.__name__
    capturing = driver.current_capture()
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    state = None
    if is_random and not capturing:
        generator = next((x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Generator)), None)
        generator = generator if generator and generator.device.type == "cuda" else _default_generator()
        state = generator.initial_seed(), generator.get_offset()

    result, read_the_device = _launch(op, args, kwargs)
    addresses = []
    cpu_args, cpu_kwargs = tree_map(lambda x: _alias(x, addresses), (args, kwargs))
    if read_the_device and not capturing and name not in ("_to_copy", "copy_"):  # its result depends on the values
        values = _on_cpu(op, cpu_args, cpu_kwargs)
        if op._schema.is_mutable:
            return args[0] if result is None else result
        return tree_map_only(Tensor, Tensor.cuda, values)
    outputs = [] if op._schema.is_mutable else [_alias(x, addresses) for x in tree_leaves(result)]

    def work():
        for output, value in zip(outputs, tree_leaves(_on_cpu(op, cpu_args, cpu_kwargs)), strict=False):
            if isinstance(output, Tensor) and value is not None and output.numel():
                output.copy_(value.reshape(output.shape))

    if is_random:
        key = op, *(getattr(x, "shape", None) for x in tree_leaves(result))
        if state:
            _draws[key] = generator.get_offset() - state[1]
        work = _seeded(work, state, _draws.get(key, 4))
    _submit(name, work, addresses)
    return result


class _Arithmetic(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or any("Fake" in kind.__name__ for kind in types):
            return op(*args, **kwargs)
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass unwraps itself, and comes back
        leaves = [getattr(x, "device", x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor | torch.device)]
        devices = {device.type: device for device in reversed(leaves)}
        if "cuda" not in devices or "meta" in devices:
            return op(*args, **kwargs)
        if op.namespace == "fusedformer":
            with self:
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op._can_decompose() and not op.has_kernel_for_dispatch_key(DispatchKey.CUDA):
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if is_view or op.namespace != "aten" or _NO_ARITHMETIC.fullmatch(op.overloadpacket.__name__):
            return op(*args, **kwargs)
        with torch.cuda.device(devices["cuda"]):
            return _compute(op, args, kwargs)


class IntegerArithmetic(_Arithmetic):
    """Computes masks and indices alone, which is quick at any size. Ops on floats only launch."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(isinstance(x, Tensor) and x.is_floating_point() for x in tree_leaves((args, kwargs))):
            return op(*args, **(kwargs or {}))
        return super().__torch_dispatch__(op, types, args, kwargs)


def _capture_end(graph, real=torch.cuda.CUDAGraph.capture_end):
    _graphs[graph] = _captured.pop(driver.current_capture(), [])
    return real(graph)


def _replay_graph(graph, real=torch.cuda.CUDAGraph.replay):
    _replay.update(seed=_default_generator().initial_seed(), offset=_default_generator().get_offset())
    real(graph)
    with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
        for name, work, addresses in _graphs[graph]:
            assert driver.PAGEABLE not in map(driver.place_of, addresses), f"a graph's {name} touches freed memory"
            work()


class _InterpretedKernel:
    """Stands in for the compiled kernel of one launch, so that a replay of that launch is computed too."""

    function = packed_metadata = None

    def __init__(self, kernel, args, options):
        self._kernel = kernel
        self._options = options
        self._layouts = _map_leaves(lambda x: _Layout(x) if isinstance(x, Tensor) else x, args)

    def interpret(self, programs, stream, make_aliases):
        name = self._kernel.__name__
        assert stream == driver.current_stream(), f"{name} was launched on another stream than the current one"
        if driver.library().mock_triton_launch(name.encode(), programs, stream):
            raise RuntimeError(f"Triton Error [CUDA]: the launch of {name} failed")
        addresses = []
        with _disable_current_modes():
            aliases = make_aliases(addresses)
            places = set(map(driver.place_of, addresses))
            assert places <= {torch.cuda.current_device()}, f"{name} was given memory that is not its device's"
            _submit(name, functools.partial(interpreter.run, self._kernel, programs, aliases, self._options), addresses)

    def run(self, programs, _y, _z, stream, _function, _metadata, _launch_metadata, _on_enter, _on_exit, *args):
        """Triton's launcher, to which a replay gives addresses in the place of tensors."""

        def restore(layout, value, addresses):
            if isinstance(layout, _Layout):
                return layout.alias_at(value, addresses)
            if isinstance(layout, tuple):
                items = [restore(*pair, addresses) for pair in zip(layout, value, strict=True)]
                return getattr(layout, "_make", tuple)(items)
            return value

        if programs:
            self.interpret(programs, stream, functools.partial(restore, self._layouts, args))


class _Layout:
    """A tensor without its memory."""

    def __init__(self, tensor):
        self._blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def alias_at(self, address, addresses):
        blank = self._blank
        if blank.numel() == 0:
            return torch.empty_like(blank, device=CPU)
        addresses.append(address)
        memory = torch._C._construct_storage_from_data_pointer(address, CPU, blank.untyped_storage().nbytes())
        return torch.empty(0, dtype=blank.dtype, device=CPU).set_(memory, 0, blank.shape, blank.stride())


def _map_leaves(function, value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_map_leaves(function, item) for item in value)
    return function(value)


def _run_triton(kernel, *args, grid, warmup, real=triton.JITFunction.run, **options):
    if warmup or not kernel.fn.__module__.startswith(("fusedformer", "tests")):
        return real(kernel, *args, grid=grid, warmup=warmup, **options)
    for tensor in tree_leaves(args):
        if isinstance(tensor, Tensor):
            assert tensor.is_cuda, f"{kernel.__name__} was given a tensor on {tensor.device}"
    with _disable_current_modes():
        compiled = _InterpretedKernel(kernel, args, options)
    stream = driver.current_stream()
    compiled.interpret(grid[0], stream, lambda addresses: _map_leaves(lambda x: _alias(x, addresses), args))
    return compiled


def _has_other_listeners():
    """The package must not take our dispatch mode for a user's, under which it would replay nothing."""
    has_modes = any(not isinstance(mode, _Arithmetic) for mode in _get_current_dispatch_mode_stack())
    return has_modes or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def _binding(name):
    module, diversion = driver.emulated_extension()

    def emulate(args, kwargs):
        to_the_mock = diversion.value
        diversion.value = None
        try:
            getattr(module, name)(*args, **kwargs)
        finally:
            diversion.value = to_the_mock

    def call(*args, **kwargs):
        before = driver.counts().launches
        result = getattr(module, name)(*args, **kwargs)
        if driver.counts().launches > before:
            addresses = [x for x in (*args, *kwargs.values()) if isinstance(x, int) and 2**44 < x < 2**47]
            places = {driver.place_of(address) for address in addresses}
            assert places <= {torch.cuda.current_device()}, f"{name} was given memory that is not its device's"
            _submit(name, functools.partial(emulate, args, kwargs), addresses)
        return result

    return call if callable(getattr(module, name)) else getattr(module, name)


def _print(tensor, real=torch._tensor_str._str, **options):
    """Printing switches dispatch modes off."""
    return real(tensor.detach().cpu() if type(tensor) is Tensor and tensor.is_cuda else tensor, **options)


def _computing_in_isolation(function, real=comparing.in_isolation):
    """The swap compares a part with its stock code in a thread of its own."""

    def compute():
        with _Arithmetic():
            return function()

    return real(compute)


@contextlib.contextmanager
def computing():
    """CUDA tensors get their values: in this thread, in autograd's, and in any other that enters this too."""
    with (
        mock.patch.multiple(torch.cuda.CUDAGraph, capture_end=_capture_end, replay=_replay_graph),
        mock.patch.object(triton.JITFunction, "run", _run_triton),
        mock.patch.object(bound, "_is_tritons_own", lambda run: run is _run_triton),
        mock.patch.object(_torch_compat, "dispatcher_has_listeners", _has_other_listeners),
        mock.patch.object(comparing, "in_isolation", _computing_in_isolation),
        mock.patch.object(driver, "binding", _binding),
        mock.patch.object(torch._tensor_str, "_str", _print),
        tiles.override(),  # outdates the recordings on entry and exit: those of compiled kernels compute nothing
        _Arithmetic(),
    ):
        yield
