# What the CUDA archive is built against, and what its host has.
name: rushlight-torch
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - nvidia-cuda-cccl==13.0.* # These two have the headers that torch's own packages lack.
      - nvidia-cuda-crt==13.0.*
      - onnx
      - torch==2.11.0
      - torchvision
      - transformers
