//! A host's slice of a subnet.

use gpushim_core::plan::pool::Pool;
use ipnet::Ipv4Net;
use proptest::prelude::*;

fn pool(subnet: &str, interface: &str) -> anyhow::Result<Pool> {
    Pool::for_host(subnet.parse()?, interface.parse()?)
}

#[test]
fn a_slice_is_numbered_by_the_host_part() {
    for (subnet, interface, slice) in [
        ("10.200.0.0/16", "192.0.2.37/24", "10.200.37.0/24"),
        ("10.200.0.0/16", "172.16.3.255/22", "10.200.255.192/26"),
        ("10.0.0.0/8", "172.16.1.2/16", "10.1.2.0/24"),
    ] {
        assert_eq!(pool(subnet, interface).unwrap().slice.to_string(), slice);
    }
}

#[test]
fn a_subnet_that_cannot_work_is_refused() {
    for (subnet, interface, expected) in [
        ("10.200.0.0/24", "192.0.2.37/24", "use a /22 or a larger one"),
        ("10.200.0.0/16", "192.0.2.37/32", "no host part"),
        ("192.0.0.0/16", "192.0.2.37/24", "overlaps"),
    ] {
        assert!(pool(subnet, interface).unwrap_err().to_string().contains(expected), "{subnet}");
    }
}

proptest! {
    #[test]
    fn two_hosts_of_a_segment_never_share_an_address(subnet_len in 8..=18u8, host_bits in 1..=12u8, a: u32, b: u32) {
        let subnet = Ipv4Net::new([10, 0, 0, 0].into(), subnet_len).unwrap();
        let [a, b] = [a, b].map(|host| Ipv4Net::new((0xac10_0000 | (host % (1 << host_bits))).into(), 32 - host_bits).unwrap());
        let [first, second] = [a, b].map(|interface| Pool::for_host(subnet, interface).unwrap());
        prop_assert!(subnet.contains(&first.slice) && first.range().0 <= first.range().1);
        prop_assert_eq!(first.slice.contains(&second.range().0), a == b);
    }
}
