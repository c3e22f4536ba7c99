//! How long a cached discovery is trusted.
//!
//! Only NVML shows an NVLink's state, the fabric's state and most failures of a GPU, and asking it is
//! too slow for every start. So these facts are asked for again after a time.

use std::time::{Duration, SystemTime};

use crate::request::Purpose;
use crate::wire::inventory::CachedDiscovery;

const USUAL_LIFETIME: Duration = Duration::from_secs(3600);
/// A failed GPU shifts the ordinals that hide peers, so a start with peers trusts the cache for less.
const LINKS_LIFETIME: Duration = Duration::from_secs(600);
const FAULT_LIFETIME: Duration = Duration::from_secs(60);

impl CachedDiscovery {
    /// A discovery that ended after `asked_at` is always fresh, so that one start asks NVML only once.
    pub fn is_fresh(&self, purpose: Purpose, asked_at: SystemTime, now: SystemTime) -> bool {
        // If the clock has been set back, the age is unknown.
        let Ok(age) = now.duration_since(self.discovered_at) else { return false };
        !self.is_withdrawn && (self.discovered_at >= asked_at || age < self.lifetime(purpose))
    }

    fn lifetime(&self, purpose: Purpose) -> Duration {
        let has_fabric_fault = self.discovery.fabric_fault.is_some();
        let limit = match purpose {
            _ if self.is_partial || has_fabric_fault => FAULT_LIFETIME,
            Purpose::Links => LINKS_LIFETIME,
            Purpose::Gpus => USUAL_LIFETIME,
        };
        if has_fabric_fault || (purpose == Purpose::Links && self.discovery.links_may_be_down) {
            // Links come up within moments on a host that is booting, and never on a card with no
            // bridge. So their state is trusted for as long again as it has already lasted.
            let lasted = self.discovered_at.duration_since(self.links_unchanged_since);
            return lasted.unwrap_or_default().min(limit);
        }
        limit
    }
}
