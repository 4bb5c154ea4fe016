import hashlib
import pickle
import struct
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from seeded import initialized, losses, report, rng
from torchvision import datasets, models, transforms, tv_tensors
from torchvision.transforms import v2

Path("MNIST/raw").mkdir(parents=True, exist_ok=True)
for part in "train", "t10k":
    pixels = struct.pack(">4i", 0x803, 4, 28, 28) + rng.bytes(4 * 28 * 28)
    Path(f"MNIST/raw/{part}-images-idx3-ubyte").write_bytes(pixels)
    Path(f"MNIST/raw/{part}-labels-idx1-ubyte").write_bytes(
        struct.pack(">2i", 0x801, 4) + b"\3\1\4\1"
    )
digit, label = datasets.MNIST(".", transform=transforms.ToTensor())[2]
report("MNIST", [digit.mean(), label])

for number in range(4):
    Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
    noise = rng.integers(256, size=(50, 60, 3), dtype=np.uint8)
    Image.fromarray(noise).save(f"photos/{number % 2}/{number}.png")
steps = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Resize(36), v2.CenterCrop(32)
photos = datasets.ImageFolder("photos", v2.Compose([*steps, v2.Normalize([0.5] * 3, [0.1] * 3)]))
x, y = next(iter(torch.utils.data.DataLoader(photos, batch_size=4)))
report("ImageFolder", [x.std(), x[1, 2, 3, 4], *y])

# What is drawn at random differs between the libraries, but its shape and class do not.
for kind in transforms, v2:
    image = tv_tensors.Image(noise.transpose(2, 0, 1)).clone()
    steps = (
        kind.RandomResizedCrop(16),
        kind.RandomRotation(30),
        kind.ColorJitter(0.2, 0.2, 0.2, 0.1),
    )
    out = kind.Compose([*steps, kind.RandAugment(), kind.RandomErasing()])(image)
    report(
        kind.__name__,
        [*out.shape, out.dtype == torch.uint8, kind is transforms or type(out) is tv_tensors.Image],
    )
boxes = tv_tensors.BoundingBoxes([[1, 2, 6, 8]], format="XYXY", canvas_size=(50, 60))
_, boxes = v2.RandomHorizontalFlip(1)(image, pickle.loads(pickle.dumps(boxes.clone())))
report("boxes", boxes[0])
turned = v2.functional.rotate(x, 30, v2.InterpolationMode.BILINEAR)
report("functional", v2.functional.gaussian_blur(turned, 3)[0, 0, 16, 10:14])

model = initialized(models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=2))
report("resnet", losses(model, lambda: F.cross_entropy(model(x), y), steps=2, lr=1e-4))

torch.save(model.fc.state_dict(), "head.pth")
digest = hashlib.sha256(Path("head.pth").read_bytes()).hexdigest()[:8]
url = Path("head.pth").replace(f"head-{digest}.pth").absolute().as_uri()
report(
    "hub", torch.hub.load_state_dict_from_url(url, "hub", progress=False, check_hash=True)["bias"]
)
