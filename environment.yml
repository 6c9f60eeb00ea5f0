# conda env create -f environment.yml && conda activate ddplab && ddplab start
name: ddplab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - anywidget>=0.9.18
  - charset-normalizer>=3.4
  - cloudpickle>=3.1
  - debugpy>=1.8
  - filelock>=3.13
  - jinja2>=3
  - jupyterlab>=4.4
  - markdown-it-py>=3
  - matplotlib-base>=3.9
  - nbgrader>=0.9.5,<0.10
  - nbval>=0.11
  - numpy>=2
  - packaging>=23
  - psutil>=6
  - pydantic>=2.9
  - pygments>=2.17
  - python-dateutil>=2.8
  - rich>=13
  - scikit-learn>=1.5
  - typer>=0.15
  - pip
  - pip:
      - --editable .
