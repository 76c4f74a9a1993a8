"""How model metrics are formatted: as a percentage, or as a number in their own unit."""

# A metric that is not in `NUMBER_FORMATS` is a fraction, formatted as a percentage.
NUMBER_FORMATS = {
    "auc": ".3f",
    "r2": ".3f",
    "rmse": ".4g",
    "prediction_shift": "+.4g",
    "loss": ".4g",
    "train_loss": ".4g",
    "backdoor_lifespan_lower_bound": ".1f",
}
BACKDOOR_METRICS = ("asr", "prediction_shift")


def is_percentage(metric: str) -> bool:
    """Return whether the column `metric` is shown in percent."""
    return metric not in NUMBER_FORMATS


def format_metric(metric: str, value: float) -> str:
    """Format `value` of the column `metric`, without a percent sign."""
    if is_percentage(metric):
        return f"{100 * value:.1f}"
    # With four significant digits, a large `value` would be formatted in scientific notation.
    is_large = 1e3 <= abs(value) < 1e12
    return format(value, NUMBER_FORMATS[metric].replace(".4g", ",.0f" if is_large else ".4g"))
