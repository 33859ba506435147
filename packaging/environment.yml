# What the CUDA archive is built against, and what its host has.
name: rushlight-torch
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - onnx==1.24.0
      - torch==2.11.0
      - torchvision
      - transformers
