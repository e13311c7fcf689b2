"""Every element of a destination gets the right value, or the call is refused before any write."""

import copy
import ctypes
import gc
import os
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial, wraps
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardplan as sp
from shardplan.executor.readers.files import FileReader

from entry_points import by_load, by_pull, by_transfer, every_way, once, repeatedly
from tiers import full

A = torch.arange(16.0).view(4, 4) + 1


def refused(match):
    return pytest.raises(sp.ShardplanError, match=match)


class Engine(nn.Module):
    """Its loader passes over names that it does not know, as vLLM's do."""

    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(torch.full((8, 4), -1.0), requires_grad=False)
        self.head = nn.Parameter(torch.full((4, 4), -1.0), requires_grad=False)

    def load_weights(self, pairs):
        places = dict(zip(("gate", "up"), self.gate_up.data.chunk(2), strict=True))
        for name, whole in pairs:
            if name in ("gate", "up", "head"):
                places.get(name, self.head.data).copy_(whole)

    def is_untouched(self):
        return all((parameter == -1).all() for parameter in self.parameters())


@every_way
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("names", "message", "keep"),
    [
        (["gate", "up"], "16 of the 16 elements of 'head' unwritten", "head"),
        (["gate", "head"], "16 of the 32 elements of 'gate_up' unwritten", "gate_*"),
    ],
)
def test_a_loader_must_fill_its_module(way, strict, names, message, keep):
    engine, src = Engine(), {name: A * n for n, name in enumerate(names, 1)}
    with refused(message):
        once(way, src, engine.load_weights, strict=strict)
    assert engine.is_untouched()
    report, expected = once(way, src, engine.load_weights, keep=[keep]), Engine()
    expected.load_weights(src.items())
    torch.testing.assert_close(engine.state_dict(), expected.state_dict())
    assert way is by_load or f"for want of a source: {keep[:4]}" in report


@every_way
def test_a_function_must_fill_what_it_writes_to(way):
    pool = torch.zeros(20, 4)
    fused = pool[:8]  # the rest of the pool is no destination

    def loader(pairs):
        for name, whole in pairs:
            fused.chunk(2)[name == "up"].copy_(whole)

    with refused(r"the tensor that takes \('gate',\)"):
        once(way, {"gate": A}, loader)
    once(way, {"gate": A, "up": -A}, loader)
    assert torch.equal(fused, torch.cat([A, -A]))


def reads_values(engine, pairs):
    for name, whole in pairs:
        largest = whole.max().item()
        getattr(engine, name).data.fill_(largest)


def uses_threads(engine, pairs):
    with ThreadPoolExecutor(1) as pool:
        copies = [pool.submit(getattr(engine, name).data.copy_, whole) for name, whole in pairs]
    for one in copies:
        one.result()


@pytest.mark.parametrize("method", [reads_values, uses_threads])
def test_a_loader_that_cannot_be_traced_is_accounted_for_too(method):
    ours, theirs = (type("Odd", (Engine,), {"load_weights": method})() for _ in range(2))
    with refused("elements of 'gate_up' unwritten"):
        once(by_transfer, {"head": A}, ours.load_weights)
    assert ours.is_untouched()
    src = {"head": A, "gate_up": torch.cat([A, -A])}
    once(by_transfer, src, ours.load_weights)
    theirs.load_weights(src.items())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@every_way
def test_keep_passes_over_what_is_missing_or_of_another_shape(way):
    dst = nn.ParameterDict({n: torch.zeros(s) for n, s in {"a": (4, 4), "b": 3, "c": 2}.items()})
    src = {"a": A, "b": A.clone()}
    with refused("'c' is in dst but not in the source"):
        once(way, src, dst, strict=False, keep="b")
    with refused("has shape"):
        once(way, src, dst, keep="c")
    with refused("The pattern 'd' in keep matches no name"):
        once(way, src, dst, keep=["b", "c", "d"])
    assert not dst["a"].any()
    once(way, src, dst, keep="*")
    assert torch.equal(dst["a"], A) and not dst["b"].any() and not dst["c"].any()


def tied_with_a_table():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("table", torch.arange(4.0), persistent=False)
    return model


@every_way
def test_a_meta_module_gets_memory_but_no_garbage(way):
    trainer = tied_with_a_table()
    with torch.device("meta"):
        model = tied_with_a_table()
    with refused("'table' of dst is on the meta device"):
        once(way, trainer, model)
    assert model[0].weight.is_meta
    model.table, weight = torch.arange(4.0), model[0].weight
    once(way, trainer, model)
    assert model[0].weight is model[1].weight is weight and weight.requires_grad
    torch.testing.assert_close(model.state_dict(), trainer.state_dict())


ALIASES = {
    "state_dict": lambda model: model.state_dict(),
    "data": lambda model: {name: p.data for name, p in model.named_parameters()},
    "views": lambda model: {
        n: (p.detach()[:2], ((0, 0), (2, 4))) for n, p in model.named_parameters()
    },
}


@repeatedly
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("listing", ALIASES.values(), ids=ALIASES)
def test_an_alias_is_refused_once_its_storage_is_stale(way, side, listing):
    models = [nn.Linear(4, 2, bias=False).requires_grad_(False) for _ in range(2)]
    ends = [listing(model) if n == side else model for n, model in enumerate(models)]
    other_alias = models[side].state_dict()  # a holder that stays must not hide it
    with way(*ends) as run:
        models[0].weight.add_(1)
        run()
        assert torch.equal(models[0].weight, models[1].weight)
        models[side].double().float()
        with refused("storage that its model no longer uses"):
            run()
    assert other_alias


@repeatedly
def test_parameters_follow_new_storage_until_they_are_replaced(way):
    trainer, served = nn.Linear(4, 4, bias=False), torch.zeros(4, 4)
    with way(trainer.named_parameters(), {"weight": served}) as run:
        trainer.weight.data = A.clone()
        run()
        assert torch.equal(served, A)
    with way(trainer.named_parameters(), {"weight": served}) as run:
        trainer.weight = nn.Parameter(-A)
        with refused("no longer uses"):
            run()


@repeatedly
def test_a_snapshot_outlives_its_model(way):
    model, served = nn.Linear(4, 4, bias=False), torch.zeros(4, 4)
    with way(state := model.state_dict(), {"weight": served}) as run:
        del model
        gc.collect()
        run()
    assert torch.equal(served, state["weight"])


@repeatedly
@pytest.mark.parametrize("undo", [lambda w: w.sub_(1), lambda w: w.data.sub_(1), None])
def test_a_generator_must_leave_what_it_yields_alone(way, undo):
    weight, served = A.clone(), torch.zeros(4, 4)

    def merged():
        yield "w", weight.add_(1) if undo else weight + 1
        if undo:
            undo(weight)

    if undo:
        with refused("has changed since its generator yielded it"):
            once(way, merged, {"w": served})
    else:
        once(way, merged, {"w": served})
    assert torch.equal(served, 0 * A if undo else A + 1)


class Experts(nn.Module):
    """Holds two of three experts, by a table that may change, and caches what it derives."""

    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.zeros(2, 4, 4), requires_grad=False)
        self.other = nn.Parameter(torch.zeros(4, 4), requires_grad=False)
        self.register_buffer("derived", torch.zeros(4, 4), persistent=False)
        self.held, self.cache, self.got_whole = ["e0", "e1"], None, set()

    def load_weights(self, pairs):
        for name, whole in pairs:
            self.got_whole |= set() if whole.is_meta else {name}
            if name in self.held:
                self.stack.data[self.held.index(name)].copy_(whole)
            elif name == "other":
                self.other.data.copy_(whole)
                self.cache = None
        self.derived.copy_(self.other.T)


@pytest.mark.parametrize(
    ("way", "options"), [(by_transfer, {}), (by_pull, {}), full(by_pull, {"transport": "nixl"})]
)
def test_a_run_does_what_the_loader_would_do_now(way, options):
    src, engine = {name: A * n for n, name in enumerate(["e0", "e1", "e2", "other"], 1)}, Experts()
    with way(src, engine.load_weights, strict=False, **options) as run:
        for held in (["e0", "e1"], ["e1", "e0"], ["e2", "e0"]):
            engine.held, engine.cache = held, torch.ones(1)
            src["other"] += 1
            run()
            assert torch.equal(engine.stack, torch.stack([src[name] for name in held]))
            assert engine.cache is None and torch.equal(engine.derived, src["other"].T)
        assert engine.got_whole == {"other"}
        engine.held = ["e1"]
        for _ in range(2):
            with refused("elements of 'stack' unwritten"):
                run()
        engine.held = ["e1", "e2"]
        run()
        assert torch.equal(engine.stack, torch.stack([src["e1"], src["e2"]]))


@every_way
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float8_e4m3fn, torch.bool])
def test_floats_are_not_cast_without_a_scale(way, dtype):
    served = torch.zeros(4, 4).to(dtype)
    for dst in ({"w": served}, lambda pairs: [served.copy_(whole) for _, whole in pairs]):
        with refused("a cast with no scale"):
            once(way, {"w": A}, dst)
    assert not served.float().any()


@every_way
@pytest.mark.parametrize("scale", ["proj.weight_scale", "proj.SCB", "proj.weight.absmax", "scales"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantised_weight_is_not_widened_without_its_scale(way, scale, dtype):
    src = {"proj.weight": A.to(dtype), scale: torch.ones(1), "head.weight": A}
    dst = {"proj.weight": torch.zeros(4, 4)}
    with refused(f"without '{scale}'"):
        once(way, src, dst, strict=False)
    once(way, src, dst | {scale: torch.zeros(1)}, strict=False)
    assert torch.equal(dst["proj.weight"], A)


def mixed(dtype):
    model = nn.ModuleDict(
        {"router": nn.Linear(4, 4, bias=False), "mlp": nn.Linear(4, 4, dtype=dtype)}
    )
    model.register_buffer("bias", torch.rand(4))
    model.step, model.k_scale = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(2))
    return model


def test_a_dtype_never_silently_narrows_what_the_destination_keeps_wide():
    trainer, engine = mixed(torch.float32), mixed(torch.bfloat16)
    expected = {n: t.to(engine.state_dict()[n].dtype) for n, t in trainer.state_dict().items()}
    with refused(r"'router.weight' is float32 in the source and float32 in dst"):
        once(by_pull, trainer, engine, dtype=torch.bfloat16)
    with refused("The pattern 'gate' in dtype matches none"):
        once(by_pull, trainer, engine, dtype={"gate": None})
    with refused("not a float of 16 bits"):
        once(by_pull, trainer, engine, dtype=torch.float8_e4m3fn)
    once(by_pull, trainer, engine, dtype={"*router*": None, "mlp.*": torch.bfloat16})
    torch.testing.assert_close(engine.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("listing", [lambda m: m, lambda m: m.state_dict, nn.Module.state_dict])
def test_a_bare_dtype_skips_buffers_scales_and_scalars(listing):
    trainer, engine = mixed(torch.float32), mixed(torch.float32)
    once(by_pull, listing(trainer), engine, dtype=torch.bfloat16)
    for name, tensor in trainer.state_dict().items():
        expected = tensor if name in ("bias", "step", "k_scale") else tensor.bfloat16().float()
        assert torch.equal(engine.state_dict()[name], expected), name


def load_while(folder, change):
    """Load two tensors, and call `change` between them."""
    dst, start, calls = {"a": torch.zeros(4, 4), "b": torch.zeros(4)}, FileReader.start, []

    def changing(*arguments):
        calls.append(change() if len(calls) == 1 else None)
        return start(*arguments)

    with patch.object(FileReader, "start", changing):
        sp.load(folder, dst)
    assert len(calls) == 2
    return dst


def test_a_checkpoint_that_changes_during_a_load_gives_one_version_or_an_error(tmp_path):
    path, other = tmp_path / "model.safetensors", tmp_path / "next"
    old, new = ({"a": A * n, "b": A[0] * n} for n in (1, 2))
    save_file(old, path)
    save_file(new, other)
    torch.testing.assert_close(load_while(tmp_path, lambda: other.replace(path)), old)
    data = path.read_bytes()

    def overwrite():
        path.write_bytes(data[:-4] + bytes(4))
        os.utime(path, ns=(0, 0))  # a write within the same tick of the clock may keep the time

    for change in (overwrite, lambda: os.truncate(path, 0)):
        with refused("changed while it was being read"):
            load_while(tmp_path, change)
    save_file({"a": A}, path)
    save_file({"b": A[0].clone()}, second := tmp_path / "more.safetensors")
    save_file({"b": -A[0]}, other)
    with refused("changed while it was being read"):
        load_while(tmp_path, lambda: other.replace(second))


def test_an_index_does_not_hide_a_single_file(tmp_path):
    save_file({"w": A}, tmp_path / "part.safetensors")
    save_file({"w": -A}, tmp_path / "model.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "part.safetensors"}}')
    with refused("both 'model.safetensors' and an index"):
        sp.load(tmp_path, {"w": torch.zeros(4, 4)})
    assert torch.equal(sp.load(index, {"w": torch.zeros(4, 4)})["w"], A)


@pytest.mark.parametrize("limit", [None, 4096])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "box", [((0, 0, 0), (3, 5, 4000)), ((1, 1, 7), (3, 4, 90)), ((0, 2, 0), (2, 3, 3999))]
)
def test_files_are_read_by_runs_and_by_spans(tmp_path, box, dtype, limit):
    whole = torch.arange(3 * 5 * 4000.0).view(3, 5, 4000)
    save_file({"w": whole}, tmp_path / "model.safetensors")
    expected = whole[tuple(map(slice, *box))].to(dtype)
    dst = {"w": (torch.zeros(expected.shape, dtype=dtype), box)}
    assert torch.equal(sp.load(tmp_path, dst, memory_limit=limit)["w"][0], expected)


def test_a_dropped_publisher_frees_its_threads_and_its_tensors():
    before, weight = set(threading.enumerate()), A.clone()
    publisher, held = sp.Publisher({"w": weight}, "127.0.0.1:0"), weakref.ref(weight)
    publisher.publish()
    assert set(threading.enumerate()) - before
    del publisher, weight
    gc.collect()
    assert not set(threading.enumerate()) - before and held() is None


def random_model(rng):
    """Return a source, an engine with fused and tied weights, and what each name fills."""
    engine, src, places = nn.Module(), {}, {}
    for number in range(rng.randint(1, 4)):
        rows = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        setattr(engine, f"p{number}", nn.Parameter(torch.full((sum(rows), 3), -1.0), False))
        for part, count in enumerate(rows):
            name = f"p{number}" if len(rows) == 1 else f"p{number}_{part}"
            is_transposed = len(rows) > 1 and rng.random() < 0.3
            src[name] = torch.rand((3, count) if is_transposed else (count, 3))
            places[name] = f"p{number}", sum(rows[:part]), count, is_transposed

    def load_weights(engine, pairs):
        for name, whole in pairs:
            if name in places:
                key, start, count, is_transposed = places[name]
                value = whole.t() if is_transposed else whole
                value = value + 0 if name in computed else value
                getattr(engine, key).data.narrow(0, start, count).copy_(value)

    computed = {name for name in src if rng.random() < 0.2}
    engine.__class__ = type("Random", (nn.Module,), {"load_weights": load_weights})
    return src, engine, places


def views_of(engine, places):
    return {
        name: (lambda view: view.t() if is_transposed else view)(
            getattr(engine, key).data[at : at + n]
        )
        for name, (key, at, n, is_transposed) in places.items()
    }


@pytest.mark.parametrize("seeds", [range(60), full(range(60, 600))])
def test_every_run_of_a_random_model_is_right_or_refused(seeds):
    mistakes = ["none", "missing", "renamed", "tied", "reshaped", "stale source", "stale target"]
    for seed in seeds:
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        values, engine, places = random_model(rng)
        way, mistake = rng.choice([by_transfer, by_pull, by_load]), mistakes[seed % len(mistakes)]
        trainer, victim = nn.ParameterDict(values).requires_grad_(False), rng.choice(list(values))
        src, is_loader = dict(trainer.state_dict()), rng.random() < 0.5
        dst = engine.load_weights if is_loader else views_of(engine, places)
        if mistake in ("missing", "renamed"):
            src |= {"other": src[victim].clone()} if mistake == "renamed" or len(src) == 1 else {}
            del src[victim]
        elif mistake == "reshaped":
            src[victim] = torch.rand(5, 5)
        elif mistake == "tied" and not is_loader:
            src["twin"], dst["twin"] = src[victim] + 5, dst[victim]
        # A load has no earlier moment to be stale since, and a loader finds the present storage.
        is_harmless = mistake == "none" or (is_loader and mistake in ("tied", "stale target"))
        if way is by_load and mistake.startswith("stale"):
            mistake, is_harmless = "none", True
        before = copy.deepcopy(engine.state_dict())
        try:
            with way(src, dst, strict=rng.random() < 0.5) as run:
                if mistake.startswith("stale"):
                    (trainer if mistake == "stale source" else engine).double().float()
                for parameter in trainer.values():
                    parameter.add_(1)
                run()
        except sp.ShardplanError:
            assert not is_harmless, seed
            torch.testing.assert_close(engine.state_dict(), before)
            continue
        assert is_harmless, seed
        torch.testing.assert_close(views_of(engine, places), dict(trainer.state_dict()))


@every_way
@pytest.mark.parametrize("when", ["at the end", "if all have come", "at another name"])
def test_what_a_loader_derives_is_from_the_new_weights(way, when):
    class Deriving(Engine):
        def load_weights(self, pairs):
            seen = []
            for name, whole in pairs:
                super().load_weights([(name, whole)])
                seen.append(name)
                if when == "at another name" and len(seen) == 3:
                    self.cache = 2 * self.gate_up
            if when == "at the end" or (when == "if all have come" and len(seen) == 3):
                self.cache = 2 * self.gate_up

    engine = Deriving()
    once(way, {"gate": A, "up": -A, "head": A + 1}, engine.load_weights)
    assert torch.equal(engine.cache, 2 * torch.cat([A, -A])) and torch.equal(engine.head, A + 1)


def joining(target, pairs):
    target.copy_(torch.cat([whole for name, whole in pairs if name.endswith("weight")]))


def in_threads(target, pairs):
    with ThreadPoolExecutor(2) as pool:
        weights = [whole for name, whole in pairs if name.endswith("weight")]
        list(pool.map(torch.Tensor.copy_, target.chunk(2), weights))


@every_way
@pytest.mark.parametrize("loader", [joining, in_threads])
def test_casts_are_checked_for_tensors_that_go_whole(way, loader):
    wide, narrow = torch.zeros(8, 4), torch.zeros(8, 4, dtype=torch.int8)
    quantized = {f"{name}.weight": A.to(torch.float8_e4m3fn) for name in "kq"}
    with refused("may be its scale"):
        once(way, quantized | {"k.scale": torch.ones(1)}, partial(loader, wide), strict=False)
    with refused("a cast with no scale"):
        once(way, {"k.weight": A, "q.weight": A}, partial(loader, narrow))
    assert not (wide.any() or narrow.any())
    once(way, quantized, partial(loader, wide))
    assert torch.equal(wide, torch.cat([A, A]))


@every_way
def test_a_gap_is_not_hidden_by_scaling_or_by_a_wrapper(way):
    class Scaling(Engine):
        def load_weights(self, pairs):
            super().load_weights(pairs)
            self.gate_up.data.mul_(2)

    with refused("16 of the 32 elements of 'gate_up'"):
        once(way, {"gate": A, "head": A}, Scaling().load_weights)
    method = Engine().load_weights
    for wrapped in (partial(method), wraps(method)(lambda pairs: method(pairs))):
        with refused("elements of 'head' unwritten"):
            once(way, {"gate": A, "up": A}, wrapped)


def test_keep_does_not_hide_a_fault_of_the_loader():
    with refused("KeyError"):
        once(by_load, {"w": A}, lambda pairs: [{}[name] for name, _ in pairs], keep=["w"])


def test_tracing_leaves_no_stand_in_in_a_module_that_a_function_assigns_to():
    engine, trainer = nn.Linear(2, 2), nn.Linear(2, 2)
    before = engine.weight
    transfer = sp.Transfer(trainer, lambda pairs: engine.load_state_dict(dict(pairs), assign=True))
    assert engine.weight is before
    transfer.run()
    assert torch.equal(engine.weight, trainer.weight)


@pytest.mark.parametrize("how", ["passed again", "frozen"])
def test_a_stale_state_dict_is_refused_however_it_comes(how):
    trainer, engine = nn.Linear(2, 2), nn.Linear(2, 2)
    with patch.object(gc, "get_objects", list) if how == "frozen" else nullcontext():
        transfer = sp.Transfer(state := trainer.state_dict(), engine)
    fresh = state if how == "passed again" else None
    transfer.run(fresh)
    trainer.weight.data = torch.ones(2, 2)
    with refused("'weight' of src is on storage"):
        transfer.run(fresh)
    assert transfer.run(trainer.state_dict()).weight.tolist() == [[1, 1], [1, 1]]


def test_a_generator_may_pack_its_tensors_into_one_buffer():
    def packing():
        flat = torch.empty(2, 4, 4)
        for number, name in enumerate("ab"):
            yield name, flat[number].copy_(A + number)

    dst = sp.Transfer(packing, {name: torch.zeros(4, 4) for name in "ab"}).run()
    assert torch.equal(dst["a"], A) and torch.equal(dst["b"], A + 1)


@every_way
def test_a_meta_rnn_is_given_memory(way):
    trainer, engine = nn.LSTM(4, 2), nn.LSTM(4, 2, device="meta")
    once(way, trainer, engine)
    assert torch.equal(engine(A)[0], trainer(A)[0])


def test_objects_that_are_half_built_or_half_freed_do_not_disturb_a_transfer():
    # The garbage collector leaves a tensor like this if clearing it does not free it.
    freed, tp_clear = torch.ones(1), 51
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    slot = get_slot(("PyType_GetSlot", ctypes.pythonapi))(torch.Tensor, tp_clear)
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(slot)(freed)
    with pytest.raises(RuntimeError):
        freed.untyped_storage()
    unbuilt = nn.Linear.__new__(nn.Linear)
    dst = {"w": torch.zeros(4, 4)}
    sp.Transfer({"w": A}, dst).run()
    assert dst["w"].equal(A) and not vars(unbuilt)
