use gpushim_config::{GpuSelector, Gpus, Net, PciAddress, Peers, Rdma};
use proptest::prelude::*;

fn refusal<T: std::str::FromStr<Err = anyhow::Error>>(text: &str) -> String {
    text.parse::<T>().err().map(|error| error.to_string()).unwrap_or_default()
}

#[test]
fn every_way_to_name_a_gpu_is_read() {
    let address: PciAddress = "0000:3b:00.0".parse().unwrap();
    for (text, expected) in [
        ("3", GpuSelector::Indices(3, 3)),
        ("0-3", GpuSelector::Indices(0, 3)),
        ("GPU-12", GpuSelector::UuidPrefix("12".into())),
        ("gpu-AB12cd34-5", GpuSelector::UuidPrefix("ab12cd34-5".into())),
        ("ab12cd34-5", GpuSelector::UuidPrefix("ab12cd34-5".into())),
        ("3b:00.0", GpuSelector::Pci(address)),
        ("00000000:3B:00.0", GpuSelector::Pci(address)),
    ] {
        assert_eq!(text.parse::<Gpus>().unwrap(), Gpus::List(vec![expected]), "{text}");
    }
}

#[test]
fn a_slip_is_refused_with_the_remedy() {
    assert!(refusal::<Gpus>("3-1").contains("write 1-3"));
    assert!(refusal::<Gpus>("al").contains("did you mean \"all\"?"));
    assert!(refusal::<Gpus>("none,0").contains("cannot be combined"));
    assert!(refusal::<Gpus>(" , ").contains("empty"));
    for slip in ["1-", "-1", "0-1-2", "+1", "GPU-", "0;1", "1.0"] {
        assert!(refusal::<Gpus>(slip).contains("names no GPU"), "{slip}");
    }
    assert!(refusal::<Gpus>(&"0,".repeat(40_000)).contains("longer than"));
    assert!(refusal::<Peers>("nvlnk").contains("did you mean \"nvlink\"?"));
    assert!(refusal::<Net>("../eth0").contains("not an interface name"));
}

#[test]
fn only_interface_names_keep_their_case() {
    assert_eq!("MLX5_0,mlx5_0".parse::<Rdma>().unwrap(), Rdma::Named(vec!["mlx5_0".into()]));
    assert_eq!("enP1s0".parse::<Net>().unwrap(), Net::Named(vec!["enP1s0".into()]));
    assert_eq!(" Nearest\r\n".parse::<Net>().unwrap(), Net::Nearest);
}

fn selector() -> impl Strategy<Value = String> {
    prop_oneof![
        "[1-9]",
        "[0-4]-[5-9]",
        "GPU-[0-9a-f]{1,8}",
        "0000:[0-9a-f]{2}:[01][0-9a-f]\\.[0-7]"
    ]
}

proptest! {
    #[test]
    fn case_repeats_and_separators_make_no_difference(
        words in prop::collection::vec(selector(), 1..6),
        separator in "[, \t\r\n]{1,3}",
    ) {
        let clean = words.join(",");
        let messy = format!("{separator}{}{separator}{clean}", words.join(&separator).to_uppercase());
        prop_assert_eq!(messy.parse::<Gpus>().unwrap(), clean.parse::<Gpus>().unwrap());
    }

    #[test]
    fn a_selector_prints_as_it_was_written(word in selector()) {
        prop_assert_eq!(word.parse::<GpuSelector>().unwrap().to_string(), word);
    }

    #[test]
    fn any_text_is_read_or_refused_in_one_line(text in "(?s).{0,24}|[0-9a-f:.,-]{0,24}") {
        for message in [refusal::<Gpus>(&text), refusal::<Peers>(&text), refusal::<Net>(&text)] {
            prop_assert!(!message.contains('\n'));
        }
    }
}
