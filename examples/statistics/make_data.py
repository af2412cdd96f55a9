"""Write four hospitals' tables of made-up patients into the current folder, for study.toml.

python examples/statistics/make_data.py
secagg run examples/statistics/study.toml north.csv south.csv east.csv west.csv --out run
"""

import numpy as np
import pandas as pd

SITES = {"north": 620, "south": 410, "east": 280, "west": 190}


def patients(count: int, draw: np.random.Generator) -> pd.DataFrame:
    age = draw.normal(71 + draw.normal(0, 3), 10, count).clip(30, 99).round()
    ejection = draw.normal(38, 10, count).clip(10, 70).round()
    is_male, has_diabetes = draw.random(count) < 0.58, draw.random(count) < 0.33
    is_early = draw.random(count) < 0.45 - (age - 70) / 100
    # Each hospital has a baseline of its own, which the models adjust for.
    risk = draw.normal(0, 0.3) + 0.04 * (age - 70) - 0.03 * (ejection - 38)
    risk += 0.2 * is_male + 0.45 * has_diabetes
    is_readmitted = draw.logistic(size=count) < risk - 1.6 + 0.5 * is_early
    death = draw.exponential(1900, count) / np.exp(risk - 0.1 * is_early)
    last_seen = draw.triangular(150, 450, 900, count)
    return pd.DataFrame(
        {
            "age": age,
            "sex": np.where(is_male, "male", "female"),
            "diabetes": np.where(has_diabetes, "yes", "no"),
            "ejection": np.where(draw.random(count) < 0.03, np.nan, ejection),
            "sodium": np.where(
                draw.random(count) < 0.1, np.nan, draw.normal(138, 4, count).round()
            ),
            "discharge": np.where(is_early, "early", "usual"),
            "readmitted": np.where(is_readmitted, "yes", "no"),
            "days": np.ceil(np.minimum(death, last_seen)),
            "died": np.where(death < last_seen, "yes", "no"),
        }
    )


if __name__ == "__main__":
    draw = np.random.default_rng(0)
    for name, count in SITES.items():
        patients(count, draw).to_csv(f"{name}.csv", index=False, float_format="%g", mode="x")
        print(f"wrote {name}.csv")
