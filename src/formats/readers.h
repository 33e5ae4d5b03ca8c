// The readers that open.cpp chooses among. Each fills a trace's records, order, metadata and
// skipped entries, and throws Error if its input is damaged.
#pragma once
#include <filesystem>

#include "driftline/trace.h"
#include "formats/byte_reader.h"

namespace driftline {

bool is_safetensors(const ByteReader& file);
Trace read_safetensors(const ByteReader& file);

bool is_npy(const ByteReader& file);
Trace read_npy(const ByteReader& file);
// Adds the array in `file` to the trace as `record`, or notes in `skipped` why it is no tensor.
void add_npy_array(ByteReader file, Record record, Trace& trace);

bool is_npz(const ByteReader& file);
Trace read_npz(const ByteReader& file);

bool is_polygraphy(const ByteReader& file);
Trace read_polygraphy(const ByteReader& file);

// Our own format: a folder with a manifest.
bool is_trace_folder(const std::filesystem::path& folder);
Trace read_trace_folder(const std::filesystem::path& folder);

// A folder of npy, npz and safetensors files, taken together.
bool is_tensor_folder(const std::filesystem::path& folder);
Trace read_tensor_folder(const std::filesystem::path& folder);

}  // namespace driftline
