"""Stands in for the XGBoost image's package, which is not on PyPI."""


def main():
    print("the built-in algorithm is running")
