//! `setup`, and `belljar image build`.
