// Shows an ExecuTorch value to the C runtime, as a dense tensor in C order.
#pragma once

#include <delegate.h>
#include <executorch/runtime/core/evalue.h>

#include <cstring>
#include <vector>

namespace delegate_executorch {

using executorch::aten::ScalarType;
using executorch::aten::Tensor;

// With no lanes, which the runtime refuses, for a dtype that it lacks.
inline dlg_dtype dtype_of(const Tensor &tensor) {
    static constexpr struct {
        ScalarType type;
        uint8_t code;
    } codes[] = {
        {ScalarType::Float, DLG_FLOAT},
        {ScalarType::Half, DLG_FLOAT},
        {ScalarType::Double, DLG_FLOAT},
        {ScalarType::BFloat16, DLG_BFLOAT},
        {ScalarType::Char, DLG_INT},
        {ScalarType::Short, DLG_INT},
        {ScalarType::Int, DLG_INT},
        {ScalarType::Long, DLG_INT},
        {ScalarType::Byte, DLG_UINT},
        {ScalarType::UInt16, DLG_UINT},
        {ScalarType::UInt32, DLG_UINT},
        {ScalarType::UInt64, DLG_UINT},
        {ScalarType::ComplexFloat, DLG_COMPLEX},
        {ScalarType::ComplexDouble, DLG_COMPLEX},
        {ScalarType::Bool, DLG_BOOL},
    };
    for (const auto &row : codes)
        if (row.type == tensor.scalar_type()) return {row.code, static_cast<uint8_t>(8 * tensor.element_size()), 1};
    return {};
}

// One input or output. A tensor in C order is used where it lies; any other goes through a copy.
class Operand {
   public:
    dlg_tensor view(int64_t number) {
        number_ = number;
        return {&number_, {DLG_CPU, 0}, 0, {DLG_INT, 64, 1}, nullptr, nullptr, 0};
    }

    dlg_tensor view(const Tensor &tensor) {
        shape_.assign(tensor.sizes().begin(), tensor.sizes().end());
        strides_.resize(shape_.size());
        int64_t stride = 1;
        for (size_t at = shape_.size(); at-- > 0;) {
            const size_t axis = tensor.dim_order()[at];
            strides_[axis] = stride;
            stride *= shape_[axis];
        }
        data_ = static_cast<char *>(tensor.mutable_data_ptr());
        width_ = tensor.element_size();
        copied_ = data_ && tensor.numel() && !is_in_order();
        if (copied_) copy_.resize(tensor.nbytes());
        const auto rank = static_cast<int32_t>(shape_.size());
        return {copied_ ? copy_.data() : data_, {DLG_CPU, 0}, rank, dtype_of(tensor), shape_.data(), nullptr, 0};
    }

    void read() {
        if (copied_) transfer<true>(0, data_, copy_.data());
    }

    void write() {
        if (copied_) transfer<false>(0, data_, copy_.data());
    }

   private:
    bool is_in_order() const {
        int64_t stride = 1;
        for (size_t axis = shape_.size(); axis-- > 0; stride *= shape_[axis])
            if (shape_[axis] != 1 && strides_[axis] != stride) return false;
        return true;
    }

    // Returns where the next element of the copy lies.
    template <bool reading>
    char *transfer(size_t axis, char *theirs, char *ours) const {
        for (int64_t index = 0; index < shape_[axis]; index++, theirs += strides_[axis] * width_) {
            if (axis + 1 < shape_.size()) {
                ours = transfer<reading>(axis + 1, theirs, ours);
            } else {
                std::memcpy(reading ? ours : theirs, reading ? theirs : ours, width_);
                ours += width_;
            }
        }
        return ours;
    }

    std::vector<int64_t> shape_, strides_;
    std::vector<char> copy_;
    char *data_ = nullptr;
    size_t width_ = 0;
    int64_t number_ = 0;
    bool copied_ = false;
};

} // namespace delegate_executorch
