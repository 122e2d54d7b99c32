//! The session's own methods, which run one sequence at a time.

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{Sampling, SamplingLogits};
use libmir_cuda::{CudaModelSession, CudaMoeModelSession};
use libmir_reference::{best_candidates, choose_token};

use crate::support::{Fixture, assert_refused, backends, blank, options, read, table};

#[test]
#[ignore = "needs a GPU"]
fn conversations_take_turns_on_one_set_of_weights() {
    let fixture = Fixture::open("qwen3-sliding");
    for backend in backends() {
        let model = fixture.model(&backend);
        let mut sessions = [(); 2]
            .map(|()| CudaMoeModelSession::new(&model, options(2).with_max_rows(5)).unwrap());
        // Each is a session, a range of pages and a prompt length.
        let conversations =
            [(0, 0, 17), (0, 1, 3), (1, 0, 11)].map(|place| (Uuid::new_v4(), place));
        for (id, (session, pages, prompt)) in conversations {
            let logits = sessions[session].prefill(
                id,
                &fixture.tokens[..prompt],
                &table(pages, prompt),
                SamplingLogits::Full,
            );
            fixture.assert_logits(prompt - 1, &read(&backend, logits.unwrap()));
        }
        for turn in 0..10 {
            for (id, (session, pages, prompt)) in conversations {
                let position = prompt + turn;
                sessions[session]
                    .decode(id, fixture.tokens[position], &table(pages, position + 1))
                    .unwrap();
                fixture.assert_logits(position, &read(&backend, sessions[session].logits()));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tokens_that_stay_on_the_device_give_the_same_text() {
    let fixture = Fixture::open("llama");
    let seeded = SamplingLogits::Sample(Sampling::new(1.5, 40, 0.95, 7).unwrap());
    for backend in backends() {
        for policy in [SamplingLogits::None, seeded] {
            let (mut session, id) = (fixture.session(&backend, options(1)), Uuid::new_v4());
            session.prefill(id, &fixture.tokens[..4], &table(0, 4), policy).unwrap();
            for length in 4..30 {
                let token = backend.stream().read(session.sample(policy).unwrap()).unwrap()[0];
                assert_eq!(token, choose_token(&read(&backend, session.logits()), policy, length));
                session.decode(id, token, &table(0, length + 1)).unwrap();
            }
            let through_the_host = read(&backend, session.logits());

            session.prefill(id, &fixture.tokens[..4], &table(0, 4), policy).unwrap();
            for length in 4..29 {
                session.decode_sampled_for_sampling(id, &table(0, length + 1), policy).unwrap();
            }
            assert_eq!(
                read(&backend, session.decode_sampled(id, &table(0, 30)).unwrap()),
                through_the_host
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn candidates_come_from_the_last_logits() {
    let fixture = Fixture::open("gemma3");
    for backend in backends() {
        let mut session = fixture.session(&backend, options(1).with_sampled_vocabulary(50));
        assert_refused(session.sample(SamplingLogits::None), "no logits");
        let logits = session.decode_for_sampling(
            Uuid::new_v4(),
            3,
            &table(0, 1),
            SamplingLogits::TopK { k: 5 },
        );
        let logits = read(&backend, logits.unwrap());
        assert_eq!(session.read_candidates().unwrap(), [best_candidates(&logits[..50], 5)]);
        session.sample(SamplingLogits::TopK { k: 200 }).unwrap();
        assert_eq!(session.read_candidates().unwrap(), [best_candidates(&logits[..50], 200)]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_after_a_larger_prefill_and_a_warm_up() {
    let fixture = Fixture::open("llama");
    for backend in backends() {
        let (mut session, id, other) =
            (fixture.session(&backend, options(2)), Uuid::new_v4(), Uuid::new_v4());
        session.decode(id, fixture.tokens[0], &table(0, 1)).unwrap();
        session
            .prefill(other, &fixture.tokens, &table(1, fixture.tokens.len()), SamplingLogits::None)
            .unwrap();
        assert_refused(session.decode_sampled(id, &table(0, 2)), "sampled no token");
        session.warm_up().unwrap();
        backend.trim_memory_pool(0).unwrap();
        fixture.assert_logits(
            1,
            &read(&backend, session.decode(id, fixture.tokens[1], &table(0, 2)).unwrap()),
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_sequence_moves_to_a_session_on_another_thread() {
    let fixture = Fixture::open("llama");
    for backend in backends() {
        let (model, id) = (fixture.model(&backend), Uuid::new_v4());
        let [mut first, mut second] =
            [(); 2].map(|()| CudaModelSession::new(&model, options(2)).unwrap());
        first.prefill(id, &fixture.tokens[..6], &table(0, 6), SamplingLogits::None).unwrap();
        for (from, to) in first.caches_mut().iter().zip(second.caches_mut()) {
            let mut page = blank(&backend, from.pages().layout().page_bytes() / 2);
            for index in 0..2 {
                from.export_page(table(0, 6).pages()[index], &mut page).unwrap();
                to.import_page(table(1, 6).pages()[index], &page).unwrap();
            }
        }
        drop(first);
        let decode = || read(&backend, second.decode(id, fixture.tokens[6], &table(1, 7)).unwrap());
        fixture.assert_logits(6, &std::thread::scope(|scope| scope.spawn(decode).join().unwrap()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn dropping_a_running_session_frees_all_of_it() {
    let fixture = Fixture::open("llama");
    for backend in backends() {
        let mut session = fixture.session(&backend, options(1));
        session.decode(Uuid::new_v4(), 1, &table(0, 1)).unwrap();
        drop(session);
        let mut session = fixture.session(&backend, options(1));
        fixture.assert_logits(
            0,
            &read(
                &backend,
                session.decode(Uuid::new_v4(), fixture.tokens[0], &table(0, 1)).unwrap(),
            ),
        );
        drop(session);
        backend.synchronize().unwrap();
        assert_eq!(backend.pool().used_bytes(), 0);
    }
}
