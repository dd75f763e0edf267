# From the checkout: conda env create -f environment.yml && conda activate moelab && jupyter lab
name: moelab
channels:
  - conda-forge
dependencies:
  - python=3.11
  - jupyterlab
  - matplotlib
  - ipywidgets
  - anywidget
  - pandas
  - pip
  # torch and Triton come from pip, because conda-forge's torch can resolve to a CPU build on a GPU machine.
  - pip:
      - torch==2.13.0
      - -e .[dev]
variables:
  # Otherwise torch can load the system's older libstdc++ first, and then matplotlib and sqlite3 fail to import.
  # macOS and Windows ignore it.
  LD_PRELOAD: libstdc++.so.6
