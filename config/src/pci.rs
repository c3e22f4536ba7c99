//! PCI addresses.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Serialize, Serializer};

/// A PCI function's address. Sorting by address gives what the manual calls PCI order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    /// Builds an address from a routing ID, which packs bus, device and function into 16 bits.
    pub fn from_routing_id(domain: u32, id: u16) -> Self {
        let [bus, slot] = id.to_be_bytes();
        Self { domain, bus, device: slot >> 3, function: slot & 7 }
    }

    pub fn first_function(self) -> Self {
        Self { function: 0, ..self }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let hex = |digits: &str| {
            // `from_str_radix` would also accept a sign.
            if digits.starts_with('+') { None } else { u32::from_str_radix(digits, 16).ok() }
        };
        let byte = |digits, max| u8::try_from(hex(digits)?).ok().filter(|value| *value <= max);
        let (slot, function) = text.split_once('.')?;
        let (bus, device) = slot.rsplit_once(':')?;
        let (domain, bus) = bus.split_once(':').unwrap_or(("0", bus));
        Some(Self {
            domain: hex(domain)?,
            bus: byte(bus, 0xff)?,
            device: byte(device, 0x1f)?,
            function: byte(function, 7)?,
        })
    }
}

/// Takes the spellings of sysfs (`0000:3b:00.0`), NVML (`00000000:3B:00.0`) and lspci (`3b:00.0`).
impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).with_context(|| format!("{text:?} is not a PCI address"))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl Serialize for PciAddress {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}
