# Exporters and peers, for the benchmark and the comparisons with other runtimes.
name: rushlight-peers
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch=2.13.0=cpu_mkl*
  - torchvision=0.28
  - pip
  - pip:
      - matplotlib
      - ml_dtypes<0.7 # As in the main environment.
      - onnx==1.24.0
      - onnxruntime
      - onnxruntime-extensions
      - onnxruntime-genai
      - onnxscript
      - opencv-python-headless
      - openvino
      - playwright
      - polygraphy
      - pytest
      - ray
      - scikit-learn
      - skl2onnx
      - timm
      - tract
      - transformers
