//! What a plot shows.

#[derive(Clone, Copy)]
pub(super) struct Point {
    pub bytes: f64,
    pub time_us: f64,
}

impl Point {
    /// In GB/s.
    pub(super) fn bandwidth(&self) -> f64 {
        self.bytes / self.time_us / 1e3
    }
}

#[derive(Clone)]
pub(super) struct Curve {
    pub name: String,
    /// What was timed, such as "all-reduce" and "2 ranks".
    pub facts: Vec<String>,
    /// By rising size.
    pub points: Vec<Point>,
}

impl Curve {
    pub(super) fn label(&self) -> String {
        match self.facts.is_empty() {
            true => self.name.clone(),
            false => format!("{} ({})", self.name, self.facts.join(", ")),
        }
    }
}

pub(super) struct Chart {
    pub title: String,
    pub curves: Vec<Curve>,
}

impl Chart {
    /// The facts that all curves share become the title, so that labels show how they differ.
    pub(super) fn new(mut curves: Vec<Curve>) -> Self {
        let mut shared = curves.first().map_or(Vec::new(), |curve| curve.facts.clone());
        shared.retain(|fact| curves.iter().all(|curve| curve.facts.contains(fact)));
        curves.iter_mut().for_each(|curve| curve.facts.retain(|fact| !shared.contains(fact)));
        let title = if shared.is_empty() { "allring bench".into() } else { shared.join(", ") };
        Self { title, curves }
    }
}
