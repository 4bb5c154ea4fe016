"""The examples explain what is wrong with their input."""

import gzip

import numpy as np
import pytest

from tests.examples.support import idx_file

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def test_a_text_that_is_too_short_is_explained(run, text):
    text.write_text("warp")
    with pytest.raises(SystemExit, match="tokens, but got 4"):
        run("char_gpt", text)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_text_that_is_not_utf8_is_explained(run, text, encoding):
    text.write_text("café " * 999, encoding)
    with pytest.raises(SystemExit, match="is not UTF-8"):
        run("char_gpt", text)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (IMAGES, None, "There is no train-images"),
        (IMAGES, lambda content: content[:-5], "truncated.*313,600 values, but it holds 313,595"),
        (IMAGES, lambda content: content[:10], "truncated.*header"),
        (IMAGES, lambda content: gzip.compress(content)[:500], "truncated.*compressed"),
        (IMAGES, lambda content: gzip.compress(content)[:-8] + bytes(8), "damaged"),
        (IMAGES, lambda content: b"<html>Not found</html>", "not an IDX file"),
        (IMAGES, lambda content: idx_file(np.zeros(400)), "not an IDX file of 3-dimensional"),
        (IMAGES, lambda content: idx_file(np.zeros((400, 8, 8))), "expected 28x28"),
        (LABELS, lambda content: idx_file(np.zeros(7)), "7 labels for 400 images"),
        (LABELS, lambda content: idx_file(np.full(400, 26)), "labels below 10, but got 26"),
    ],
)
def test_bad_data_files_are_explained(example, folder, name, spoil, message):
    path = folder / name
    if spoil is None:
        path.unlink()
    else:
        path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(SystemExit, match=message) as raised:
        example("fashion_mlp").main([str(folder)])
    assert name in str(raised.value)
