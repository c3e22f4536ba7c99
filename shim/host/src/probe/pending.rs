//! The list on which probes note what the host lacks.

use std::cell::RefCell;
use std::time::SystemTime;

use gpushim_core::facts::preparation::Preparation;

pub struct Pending {
    /// When the first probe began. What was learnt since then is not asked for again.
    pub asked_at: SystemTime,
    tried: Vec<Preparation>,
    steps: RefCell<Vec<Preparation>>,
}

impl Default for Pending {
    fn default() -> Self {
        Self { asked_at: SystemTime::now(), tried: Vec::new(), steps: RefCell::default() }
    }
}

impl Pending {
    /// Empties the list for another probe, after its steps were tried.
    pub fn mark_tried(&mut self) {
        self.tried.append(self.steps.get_mut());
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
