# What the CUDA archive is built against, and what its host has.
name: rushlight-torch
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - nvidia-cuda-cccl==13.0.* # These two complete the headers of the CUDA that torch brings.
      - nvidia-cuda-crt==13.0.*
      - onnx==1.24.0
      - torch==2.11.0
      - torchvision
      - transformers
