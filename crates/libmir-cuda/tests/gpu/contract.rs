//! The promises of every executor, for each way in which layers remember.

use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step, check_contract,
};
use libmir_cuda::libmir_runtime::kv::{Content, KvElement, Lease};
use libmir_cuda::libmir_runtime::{SessionOptions, Uuid};
use libmir_cuda::{CudaModel, CudaModelSession};

use crate::support::{Fixture, backends, options, upload};

#[test]
#[ignore = "needs a GPU"]
fn sessions_keep_the_contract_and_deterministic_ones_to_the_bit() {
    for fixture in
        ["llama", "mistral-sharded", "gemma4", "gemma4-shared-kv", "gemma4-layer-inputs", "gpt-oss"]
            .map(Fixture::open)
    {
        println!("{:?}", fixture.folder);
        // Near a tie, rounding chooses an expert, and the contract's tokens do not avoid ties.
        let folder = tempfile::tempdir().unwrap();
        let untied = fixture.with_every_expert(folder.path());
        for backend in backends() {
            let model = CudaModel::load(&backend, &untied, |_, _| {}).unwrap();
            check_contract(
                |options| CudaModelSession::new(&model, options).unwrap(),
                fixture.tolerance(),
            );
            let model = fixture.model(&backend);
            check_contract(
                |options| CudaModelSession::new(&model, options.with_deterministic(true)).unwrap(),
                0.0,
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_treatment_of_heads_keeps_it_to_the_bit_with_fp8_too() {
    let names =
        ["deepseek-v3", "deepseek-v3-plain-queries", "minimax-m2", "glm4", "ministral3", "olmo3"];
    for (fixture, backend) in
        names.map(Fixture::open).iter().flat_map(|it| backends().map(move |backend| (it, backend)))
    {
        println!("{:?}", fixture.folder);
        let model = fixture.model(&backend);
        for element in [KvElement::Bf16, KvElement::Fp8] {
            let open = |it: SessionOptions| {
                CudaModelSession::new(&model, it.with_deterministic(true).with_kv_element(element))
                    .unwrap()
            };
            check_contract(open, 0.0);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_sequence_moves_to_another_session_with_the_blocks_that_it_still_holds() {
    let fixture = Fixture::open("gemma4");
    let run = |session: &mut CudaModelSession, tokens: &[u32], lease: &Lease| {
        let input = Input::Tokens(tokens);
        let sequences =
            [SequenceStep::new(Uuid::nil(), input, lease.table(), SamplingLogits::None)];
        let step = Step::new(&sequences).with_readback(Readback::Logits(Positions::All));
        session.enqueue(&step).unwrap();
        session.read().unwrap().values
    };
    for backend in backends() {
        let [mut from, mut to] = [1, 2].map(|size| fixture.session(&backend, options(size)));
        let [mut first, mut second] = [&from, &to].map(|it| it.limits().cache_manager().unwrap());
        let mut lease = first.start();
        first.grow(&mut lease, 26).unwrap();
        run(&mut from, &fixture.tokens[..26], &lease);
        let all = lease.table().blocks().count();
        first.commit(&mut lease, Content::new(&fixture.tokens[..26], &[])).unwrap();
        assert!(lease.table().blocks().count() < all);

        let mut moved = second.adopt(lease.table()).unwrap();
        let mut block = upload(&backend, &vec![0_u8; from.block_bytes()]);
        for (source, target) in lease.table().blocks().zip(moved.table().blocks()) {
            from.export_block(source, &mut block).unwrap();
            to.import_block(target, &block).unwrap();
        }
        second.grow(&mut moved, 4).unwrap();
        fixture.assert_logits(26, &run(&mut to, &fixture.tokens[26..30], &moved));
    }
}
