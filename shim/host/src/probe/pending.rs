//! The list on which probes note what the host lacks.

use std::cell::RefCell;

use gpushim_core::facts::preparation::Preparation;

#[derive(Default)]
pub struct Pending {
    tried: Vec<Preparation>,
    steps: RefCell<Vec<Preparation>>,
}

impl Pending {
    /// A list for probing again after these steps were tried.
    pub fn after(tried: Vec<Preparation>) -> Self {
        Self { tried, steps: RefCell::default() }
    }

    /// Notes that `step` is needed. Returns false if it has been tried already and did not help, in
    /// which case the probe must not count on it.
    pub fn offer(&self, step: Preparation) -> bool {
        if self.tried.contains(&step) {
            return false;
        }
        let mut steps = self.steps.borrow_mut();
        if !steps.contains(&step) {
            tracing::debug!("a start must first {step}");
            steps.push(step);
        }
        true
    }

    pub fn steps(&self) -> Vec<Preparation> {
        self.steps.borrow().clone()
    }
}
