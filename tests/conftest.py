def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=60, help="cases for each family of operators")
    parser.addoption("--program", default="build/bin/rushlight")
