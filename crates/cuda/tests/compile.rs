//! The kernels compile. This needs NVRTC, but no GPU.

#[test]
#[ignore = "needs NVRTC: pip install nvidia-cuda-nvrtc"]
fn kernels_compile_for_ampere_and_hopper() {
    for architecture in [80, 90] {
        let image = allring_cuda::kernels::compile(architecture, 13)
            .unwrap_or_else(|fault| panic!("{fault}"));
        assert!(image.starts_with(b"\x7fELF"));
    }
}
