//! Stands in for `nvidia-smi -L`. Like the real one, it finds NVML by its soname.

fn main() -> anyhow::Result<()> {
    let (version, gpus) = gpushim_integration::report::nvml_gpus()?;
    println!("Driver Version: {version}");
    for (index, (model, uuid)) in gpus.iter().enumerate() {
        println!("GPU {index}: {model} (UUID: {uuid})");
    }
    Ok(())
}
