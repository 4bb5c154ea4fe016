site_name: Treadle
site_description: PyTorch-shaped training, compiled into one native program per step
# The pages then also open from the disk, with no server.
use_directory_urls: false

theme:
  name: mkdocs
  color_mode: auto
  navigation_depth: 2

markdown_extensions:
  - attr_list
  - toc:
      permalink: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

# It makes index.md from the README, and adds the reference.
hooks: [tools/manual.py]

nav:
  - Home: index.md
  - Start:
      - pytorch.md
      - capture.md
      - bridge.md
      - install.md
      - scripts.md
      - systems.md
  - Models:
      - tensors.md
      - mathematics.md
      - nn.md
      - autodiff.md
      - scan.md
      - transforms.md
      - distributions.md
      - flow.md
  - Training:
      - optim.md
      - data.md
      - epochs.md
      - amp.md
      - formats.md
      - onnx.md
      - fabric.md
      - gpu.md
  - Speed:
      - performance.md
      - benchmarks.md
  - Contributing:
      - adding-an-op.md
      - architecture.md
