"""The latent and embedding caches."""

import shutil

import numpy as np
import pytest
import torch

from loaders import Cache, Captions, Crop, Encoder, Loader, Source, get_data
from loaders.errors import CacheError, SampleError, SettingError
from tests.encoders import Model, cache_of, encoded_directly, make
from tests.helpers import (
    DATA,
    assert_resumes_at_every_step,
    dalle_configs,
    encoded,
    epochs,
    npy,
    picture,
    rows,
    write_files,
    write_pairs,
    write_shapes,
)

SAMPLES = 10
ENTRIES = 2 * SAMPLES + 2 * SAMPLES + 1  # flips, caption lines, and the empty caption


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), [(60, 90), (90, 60)] * (SAMPLES // 2))


def expected(data, count=1, gain=2.0, **changes):
    """Returns the steps of `count` epochs, encoded with no cache."""
    loader = make(data, **changes)
    return [rows(batch) for _ in range(count) for batch in encoded_directly(loader, Model(gain))]


@pytest.mark.parametrize("changes", [{}, {"workers": 0, "dtype": "float16"}, {"processes": True}, {"seed": 7}])
@pytest.mark.parametrize("prepared", [False, True])
def test_batches_are_what_the_encoders_would_give(data, tmp_path, settled, changes, prepared):
    loader = make(data, cache_of(tmp_path, Model()), **changes)
    if prepared:
        assert loader.prepare() == (ENTRIES, 0, 0, {})
    assert epochs(loader, 3) == expected(data, 3, **changes)
    assert set(loader.buckets) == {(24, 40), (40, 24)}


def test_each_entry_is_encoded_once_in_batches_and_serves_any_order(data, tmp_path, decodes):
    model = Model()
    make(data, cache_of(tmp_path, model), batch_size=5).prepare()
    assert model.pictures[-4:] == [5] * 4
    # A made-up sample is encoded twice to check the encoder, and once for the results' form at each shape.
    assert sum(model.pictures) <= 2 * SAMPLES + 2 + 2
    assert sum(model.captions) <= 2 * SAMPLES + 1 + 2 + 1
    assert max(model.captions) == 5
    decodes.clear()
    reader = Cache(tmp_path, latents=Encoder(None, Model()), embeddings=Encoder(None, [Model(), "text"]))
    changes = {"seed": 3, "batch_size": 2, "rank": 1, "world_size": 2}
    found = epochs(make(data, reader, **changes), 4)
    assert not decodes
    assert found == expected(data, 4, **changes)


def test_an_interrupted_run_goes_on_where_it_stopped(data, tmp_path):
    model = Model()

    def interrupted(batch):
        if sum(model.pictures) > 9:
            raise KeyboardInterrupt
        return model.latents(batch)

    with pytest.raises(KeyboardInterrupt):
        make(data, Cache(tmp_path, latents=Encoder(interrupted, model))).prepare()
    done = make(data, Cache(tmp_path, latents=Encoder(Model().latents, model))).prepare()
    assert done.reused >= 5
    assert done.made + done.reused == 2 * SAMPLES


def test_resume_is_exact(data, tmp_path):
    def new_loader():
        return make(data, cache_of(tmp_path, Model()))

    assert_resumes_at_every_step(new_loader(), new_loader, 2)


def test_only_edited_images_and_captions_are_encoded_again(data, tmp_path, settled):
    make(data, cache_of(tmp_path / "cache", Model())).prepare()
    copy = shutil.copytree(data, tmp_path / "copy")
    write_files(copy, {"002.jpg": encoded(picture(90, 60, 99)), "005.txt": "edited\npicture 5, near, far"})
    reader = make(copy, Cache(tmp_path / "cache", latents=Encoder(None, Model())))
    with pytest.raises(CacheError, match="holds no latent for 002.jpg.*prepare"):
        epochs(reader)
    loader = make(copy, cache_of(tmp_path / "cache", Model()))
    assert loader.prepare()[:2] == (3, ENTRIES - 3)
    assert epochs(loader, 2) == expected(copy, 2)


def test_other_weights_or_inputs_get_entries_of_their_own(data, tmp_path):
    for gain, changes in [(2.0, {}), (3.0, {}), (2.0, {"value_range": (0, 1), "text_len": 5})]:
        loader = make(data, cache_of(tmp_path, Model(gain)), **changes)
        assert loader.prepare().made == ENTRIES
        assert epochs(loader) == expected(data, 1, gain, **changes)


CHANGES = [lambda latent: latent * 0.18, lambda latent: latent * 1.03, lambda latent: latent[:, :2], torch.Tensor.half]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_function_under_the_same_identity_is_refused(data, tmp_path, change):
    make(data, Cache(tmp_path, latents=Encoder(Model().latents, "vae"))).prepare()
    with pytest.raises(CacheError, match=r"other results .* same identity, \['vae'\]"):
        epochs(make(data, Cache(tmp_path, latents=Encoder(lambda batch: change(Model().latents(batch)), "vae"))))
    assert make(data, Cache(tmp_path, latents=Encoder(Model(2.01).latents, "vae"))).prepare().made == 0


def test_the_rounding_of_other_hardware_is_no_change(data, tmp_path):
    def rounded(batch):
        latent = Model().latents(batch)
        return latent * (1 + 0.03 * (torch.arange(latent[0].numel()) % 3 - 1).view_as(latent[0]))

    make(data, Cache(tmp_path, latents=Encoder(Model().latents, "vae"))).prepare()
    assert make(data, Cache(tmp_path, latents=Encoder(rounded, "vae"))).prepare().made == 0


def test_an_encoder_that_is_being_trained_is_refused(data, tmp_path):
    model = Model()
    loader = make(data, cache_of(tmp_path, model))
    loader.prepare()
    model.load_state_dict(Model().state_dict())
    epochs(loader)
    with torch.no_grad():
        model.gain += 1
    with pytest.raises(CacheError, match="weights have changed"):
        epochs(loader)


def test_slight_noise_follows_from_the_entry_and_leaves_trainings_generator_alone(data, tmp_path):
    def latents(name):
        cache = Cache(
            tmp_path / name, latents=Encoder(lambda batch: 1 + torch.randn(len(batch["image"]), 50) / 1000, "a")
        )
        return [row["latent"] for step in epochs(make(data, cache)) for row in step]

    before = torch.get_rng_state()
    first = latents("one")
    assert torch.equal(before, torch.get_rng_state())
    assert len(set(first)) == SAMPLES
    assert latents("other") == first


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_model_in_training_mode_that_is_known_only_by_name_is_refused(data, tmp_path, from_the_start):
    model = torch.nn.Dropout(0.1).train(from_the_start)
    cache = Cache(tmp_path, latents=Encoder(lambda batch: model(batch["image"]), "dropout"))
    with pytest.raises(CacheError, match="results are random"):
        for _ in make(data, cache):
            model.train()


def test_a_model_runs_in_eval_mode_and_is_left_in_its_own(data, tmp_path):
    model = torch.nn.Dropout(0.5).train()
    cache = Cache(tmp_path, latents=Encoder(lambda batch: model(torch.ones_like(batch["image"])), model))
    assert all(batch["latent"].eq(1).all() for batch in make(data, cache))
    assert model.training


def test_an_encoder_that_drops_a_caption_now_and_then_is_refused(data, tmp_path):
    def encode(batch):
        return (1.0 + batch["tokens"]) * (torch.rand(len(batch["tokens"]), 1) > 0.1)

    with pytest.raises(CacheError, match="results are random"):
        make(data, Cache(tmp_path, embeddings=Encoder(encode, "text"))).prepare()


def test_a_function_that_changes_only_for_the_empty_caption_is_refused(data, tmp_path):
    def encode(batch):
        return 1.0 + batch["tokens"]

    def mended(batch):
        return encode(batch) * torch.tensor(list(map(bool, batch["caption"])))[:, None]

    make(data, Cache(tmp_path, embeddings=Encoder(encode, "text"))).prepare()
    with pytest.raises(CacheError, match="for the caption '' of .* other results"):
        epochs(make(data, Cache(tmp_path, embeddings=Encoder(mended, "text"))))


def test_so_is_one_that_changes_for_real_pictures_but_not_for_the_made_up_one(data, tmp_path):
    seen = []

    def encode(batch):
        seen.append(batch["image"][0])
        return batch["image"]

    def changed(batch):
        return batch["image"] if torch.equal(batch["image"][0], seen[0]) else -batch["image"]

    make(data, Cache(tmp_path, latents=Encoder(encode, "vae"))).prepare()
    with pytest.raises(CacheError, match=r"for 00\d.jpg, .* other results"):
        epochs(make(data, Cache(tmp_path, latents=Encoder(changed, "vae"))))


@pytest.mark.parametrize("pixels", [True, False])
@pytest.mark.parametrize(
    "inputs, given, staying",
    [
        (None, ["a", "b", "mask"], ["b", "mask"]),
        (["a"], ["a"], ["b", "mask"]),
        (["mask", "b", "a"], ["a", "b", "mask"], ["mask"]),
        (["b"], ["b"], ["a", "mask"]),
    ],
)
def test_inputs_say_what_the_encoder_gets_and_what_its_results_replace(tmp_path, pixels, inputs, given, staying):
    def encode(batch):
        assert list(batch) == given
        return batch[given[-1]] + 0

    for n, name in enumerate("abm"):
        write_files(tmp_path / "set", {f"{name}/0.png": encoded(picture(40, 32, n), "PNG"), "a/0.txt": "a pair"})
    source = Source(tmp_path / "set", ["a", "b"], "m")
    settings = {"image_size": 16, "crop": Crop(flip=1)}
    (plain,) = Loader(source, 1, **settings)
    for _ in range(2):
        cache = Cache(tmp_path / "cache", latents=Encoder(encode, "last", inputs), pixels=pixels)
        (batch,) = Loader(source, 1, cache=cache, **settings)
        assert [name for name in ("a", "b", "mask") if name in batch] == staying
        assert torch.equal(batch["latent"], plain[given[-1]])
        for name in (*staying, "original_size", "crop_offset"):
            assert torch.equal(batch[name], plain[name])


def test_an_embedding_is_stored_for_each_distinct_set_of_its_inputs(data, tmp_path):
    encoder = Encoder(lambda batch: torch.cat(list(batch.values()), 1) + 1, "mask", inputs=["attention_mask"])
    loader = make(data, Cache(tmp_path, embeddings=encoder, pixels=False))
    batches = list(loader)
    assert all(torch.equal(batch["embedding"], batch["attention_mask"] + 1) for batch in batches)
    assert loader.stats.kept == len({tuple(row) for batch in batches for row in batch["attention_mask"].tolist()})


def test_what_does_not_fit_is_encoded_each_time(data, tmp_path):
    loader = make(data, cache_of(tmp_path, Model(), budget=40_000))
    assert loader.prepare().left_out > 20
    assert epochs(loader, 2) == expected(data, 2)


def test_damaged_samples_and_entries(tmp_path):
    data = write_shapes(tmp_path / "set", [(60, 90)] * 6, damaged={1})
    loader = make(Source(data, repeats=2), cache_of(tmp_path / "cache", Model()))
    assert list(loader.prepare().damaged) == ["001.jpg"]
    for path in (tmp_path / "cache").glob("*.data"):
        path.write_bytes(b"\x07" * path.stat().st_size)
    assert epochs(loader, 2) == expected(Source(data, repeats=2), 2)


def test_embeddings_alone_go_with_pixels_a_transform_or_latent_files(data, tmp_path):
    model = Model()
    text = Encoder(model.embeddings, model)
    assert {"image", "states"} <= set(next(iter(make(data, Cache(tmp_path, embeddings=text)))))
    alone = Cache(tmp_path / "alone", embeddings=text, pixels=False)
    assert {"image", "states"} <= set(next(iter(make(data, alone, transform=lambda image: image.rotate(5)))))
    assert {path.name.split("-")[0] for path in (tmp_path / "alone").glob("*.data")} == {"embeddings"}
    write_files(tmp_path / "latents", {"a.npy": npy(np.ones((2, 3, 3), "f4")), "a.txt": "four"})
    (batch,) = Loader(Source(tmp_path / "latents", latents="."), 1, tokenizer="simple", cache=alone)
    assert batch["length"].tolist() == [4]
    assert batch["latent"].shape == (1, 2, 3, 3)


def test_the_encoder_sees_all_of_a_samples_pictures_and_tokenizers(tmp_path):
    write_files(tmp_path / "set", {f"{name}/0.png": encoded(picture(32, 32), "PNG") for name in "abm"})
    write_files(tmp_path / "set", {"a/0.txt": "a pair"})
    latents = Encoder(lambda batch: {f"{name}_latent": each[:, :, 0] for name, each in batch.items()}, "rows")
    embeddings = Encoder(lambda batch: batch["tokens"]["x"] + batch["tokens"]["y"], "sum")
    source = Source(tmp_path / "set", ["a", "b"], "m")
    cache = Cache(tmp_path / "cache", None, latents, embeddings)
    (batch,) = Loader(source, 1, image_size=16, tokenizer={"x": "simple", "y": "simple"}, cache=cache)
    assert [batch[f"{name}_latent"].shape for name in ("a", "b", "mask")] == [(1, 3, 16), (1, 3, 16), (1, 1, 16)]
    assert torch.equal(batch["embedding"], 2 * batch["tokens"]["x"])


def test_a_stored_cache_of_version_1_opens_whole(tmp_path):
    stored = shutil.copytree(DATA / "cache-v1", tmp_path / "stored")
    model = Model()
    for encoders in ((None, None), (model.latents, model.embeddings)):
        cache = Cache(stored / "cache", None, Encoder(encoders[0], model), Encoder(encoders[1], "text"))
        loader = Loader(stored / "set", 2, image_size=8, shuffle=False, tokenizer="simple", text_len=4, cache=cache)
        (batch,) = loader
        assert (batch["latent"].flatten(1) * 255 / 2).round().tolist() == [[200, 100, 50], [10, 20, 30]]
        assert batch["length"].tolist() == [6, 9]
        assert loader.stats.kept == 0


@pytest.mark.parametrize(
    "encode, error, words",
    [
        (lambda batch: batch["image"].numpy(), CacheError, "must return a tensor"),
        (lambda batch: batch["image"][0], CacheError, r"a row for each of its 1 samples, .* not \(3, 24, 40\)"),
        (lambda batch: {}, CacheError, "must return a tensor"),
        (lambda batch: {"tokens": batch["image"]}, CacheError, "already have an entry"),
        (lambda batch: batch["image"][..., : len(batch["image"])], CacheError, "but .* before"),
        (lambda batch: batch["image"] / (len(batch["image"]) == 1), SampleError, r"00\d.jpg: .* NaN or infinity"),
        (lambda batch: batch["pixels"], SampleError, "encoder failed .* KeyError"),
        (None, CacheError, "holds no latent for pictures of 24x40"),
    ],
)
def test_a_faulty_encoder_gets_a_clear_error(data, tmp_path, encode, error, words):
    with pytest.raises(error, match=words):
        make(data, Cache(tmp_path, latents=Encoder(encode, "faulty"))).prepare()


def test_settings_that_cannot_be_encoded_once_are_refused(data, tmp_path):
    cache = cache_of(tmp_path, Model())
    for build, words in [
        (lambda: make(data, cache, crop=Crop(jitter=4)), "belongs to one crop"),
        (lambda: make(data, cache, captions=Captions(shuffle_tags=True)), "new caption every time"),
        (lambda: Loader(Source(data, latents="."), 1, cache=cache), "holds latents already"),
        (lambda: get_data(dalle_configs(data, cache=cache), None, 8), "takes no encoder"),
        (lambda: Encoder(len, ""), "identity"),
        (lambda: Encoder("vae", len), "function"),
        (lambda: Encoder(len, "vae", "image"), "inputs must be a list"),
        (lambda: make(data, Cache(tmp_path, latents=Encoder(len, "vae", ["imag"]))), "did you mean 'image'"),
        (lambda: Cache(tmp_path, latents=len), "loaders.Encoder"),
    ]:
        with pytest.raises(SettingError, match=words):
            build()


@pytest.mark.cuda
def test_encoders_and_batches_are_on_the_gpu(data, tmp_path):
    model = Model().cuda()
    loader = make(data, Cache(tmp_path, latents=Encoder(model.latents, model)), device="cuda")
    for ours, plain in zip(loader, make(data, device="cuda")):
        assert ours["latent"].is_cuda
        assert torch.equal(ours["latent"], model.latents(plain))


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight[-1, -1].add_(0.01),
        lambda weight: weight.copy_(weight.T.clone()),
    ],
    ids=["all", "one", "moved"],
)
def test_weights_that_change_through_data_store_nothing_under_the_old_identity(tmp_path, change):
    def loader_of(model):
        def encode(batch):
            return batch["image"][:, :, :3, :3] @ model.weight

        cache = Cache(tmp_path / "cache", latents=Encoder(encode, model))
        return Loader(tmp_path / "set", 2, image_size=8, cache=cache, shuffle=False), encode

    write_pairs(tmp_path / "set", 8)
    model = torch.nn.Linear(3, 3)
    old = model.weight.detach().clone()
    batches = iter(loader_of(model)[0])
    next(batches)
    change(model.weight.data)
    with pytest.raises(CacheError, match="weights have changed"):
        next(batches)
    model.weight.data.copy_(old)
    later, encode = loader_of(model)
    for cached, plain in zip(later, Loader(tmp_path / "set", 2, image_size=8, shuffle=False)):
        assert torch.equal(cached["latent"], encode(plain))
    model.weight.data.mul_(2)
    with pytest.raises(CacheError, match="weights have changed"):
        next(iter(later))  # nothing is left to encode, but the results are no longer this model's
