//! Quantities, written for people.

/// As in `512 B` or `1.5 MiB`.
pub(crate) fn size_name(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// As in `250 ns` or `1.2 ms`.
pub(crate) fn time_name(microseconds: f64) -> String {
    scaled(microseconds * 1e3, 1e3, &["ns", "µs", "ms", "s"])
}

/// As in `12.5 MB/s` or `3 GB/s`.
pub(crate) fn bandwidth_name(gigabytes_per_second: f64) -> String {
    scaled(gigabytes_per_second * 1e9, 1e3, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

/// Three digits of the largest unit that fits.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.round() >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let shift = [1.0, 10.0, 100.0][usize::from(value < 100.0) + usize::from(value < 10.0)];
    format!("{} {}", (value * shift).round() / shift, units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_take_the_largest_unit_that_fits() {
        assert_eq!([0.0, 1000.0, 1536.0].map(size_name), ["0 B", "1000 B", "1.5 KiB"]);
        assert_eq!(
            [0.1, 12.34, 999.9, 1e9].map(time_name),
            ["100 ns", "12.3 µs", "1 ms", "1000 s"]
        );
        assert_eq!(bandwidth_name(0.0125), "12.5 MB/s");
    }
}
